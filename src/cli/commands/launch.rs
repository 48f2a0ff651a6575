//! `gpurun exec`, `run`, `shell` and `test`, and the form without a verb.

use anyhow::Result;

use super::instance;
use crate::plan::Plan;
use crate::request::launch::Request;
use crate::request::settings::Settings;
use crate::{launch, pull, report, sys};

pub fn run(request: Request, settings: &Settings) -> Result<u8> {
    if let Some(name) = request.image.to_str().and_then(|image| image.strip_prefix("instance://")).map(str::to_owned) {
        return instance::join(&name, request);
    }
    let settings = &settings.for_launch(&request.fetch);
    match plan(request, None, settings)? {
        Some(plan) => Err(launch::run(plan, settings, None)),
        None => Ok(0),
    }
}

/// Makes the plan. For `--dry-run` it prints the plan in place of returning it.
pub fn plan(request: Request, instance: Option<String>, settings: &Settings) -> Result<Option<Plan>> {
    let image = pull::open(&request.image, &request.fetch, settings)?;
    sys::memory::keep_freed();
    let is_dry_run = request.is_dry_run;
    let plan = Plan::new(request, image, instance, settings)?;
    if is_dry_run {
        return report::output(plan.explain()).map(|()| None);
    }
    if report::is_shown(report::Level::Debug) {
        report::debug(plan.explain());
    }
    Ok(Some(plan))
}
