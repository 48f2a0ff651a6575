//! The `%app...` sections: programs with their own folder, variables and scripts, laid out as SCIF describes.

use anyhow::Result;

use super::metadata::{parse_labels, script, write_labels};
use super::parse::Stage;
use super::sandbox::Sandbox;

/// A section, its file under the app's `scif`, and the variable that names that file.
const FILES: [(&str, &str, Option<&str>); 5] = [
    ("appenv", "env/90-environment.sh", Some("ENV")),
    ("apprun", "runscript", Some("RUN")),
    ("appstart", "startscript", Some("START")),
    ("apptest", "test", None),
    ("apphelp", "runscript.help", None),
];

pub fn folder(app: &str) -> String {
    format!("/scif/apps/{app}")
}

fn exports(variables: &[(&str, String)], suffix: &str) -> String {
    variables.iter().map(|(name, value)| format!("export SCIF_{name}{suffix}={value}\n")).collect()
}

/// An app's name is safe in a script as it is: the parser allows no other.
pub fn create(stage: &Stage, sandbox: &Sandbox) -> Result<()> {
    for app in stage.apps() {
        let (root, data) = (folder(app), format!("/scif/data/{app}"));
        let (meta, labels_file) = (format!("{root}/scif"), format!("{root}/scif/labels.json"));
        let places = [("APPROOT", root.clone()), ("APPMETA", meta.clone()), ("APPDATA", data.clone())];
        let programs = [("APPBIN", format!("{root}/bin")), ("APPLIB", format!("{root}/lib"))];
        let transfers = [("APPINPUT", format!("{data}/input")), ("APPOUTPUT", format!("{data}/output"))];
        programs.iter().chain(&transfers).try_for_each(|(_, path)| sandbox.create_folder(path))?;

        let while_active =
            [&places[..], &transfers, &[("APPNAME", app.into()), ("DATA", "/scif/data".into())]].concat();
        sandbox.write(
            &format!("{meta}/env/01-base.sh"),
            0o755,
            format!("#!/bin/sh\n\n{}", exports(&while_active, "")),
        )?;

        let suffix = format!("_{}", app.replace(['-', '.', '+'], "_"));
        let mut always = exports(&[&places[..], &programs, &[("APPLABELS", labels_file.clone())]].concat(), &suffix);
        for (section, file, variable) in FILES {
            let Some(body) = stage.body(section, Some(app)) else { continue };
            let path = format!("{meta}/{file}");
            match section {
                "appenv" | "apphelp" => sandbox.write(&path, 0o644, body)?,
                _ => sandbox.write(&path, 0o755, script(&body, &[]))?,
            }
            always.extend(variable.map(|variable| exports(&[(&format!("APP{variable}"), path)], &suffix)));
        }
        sandbox.append_script("/.singularity.d/env/94-appsbase.sh", &always)?;

        let mut labels = parse_labels(&stage.body("applabels", Some(app)).unwrap_or_default());
        labels.insert("SCIF_APP_NAME".into(), app.into());
        write_labels(&labels_file, &labels, sandbox)?;
    }
    Ok(())
}

/// What follows `%post` in the same shell: each `%appinstall`, in its app's folder.
pub fn installation(stage: &Stage) -> String {
    let install = |app: &str| {
        let (body, root) = (stage.body("appinstall", Some(app))?, folder(app));
        Some(format!("\n. {root}/scif/env/01-base.sh\ncd {root}\n{body}"))
    };
    stage.apps().into_iter().filter_map(install).collect()
}
