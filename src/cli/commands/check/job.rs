//! Opens what a check is about, as a launch would, and gathers its facts.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail};

use crate::cuda::inspect::{Depth, Facts, Inspector, excerpt};
use crate::cuda::job::{DataImage, Job, Root, Surroundings};
use crate::cuda::view::View;
use crate::format::fatbin::Version;
use crate::format::tree::Kind;
use crate::host::allocation::Variables;
use crate::host::{self, Account};
use crate::image::{self, Storage};
use crate::launch;
use crate::plan::environment::python;
use crate::plan::layers::Data;
use crate::pull::{self, Readable};
use crate::report::message;
use crate::request::bind::Bind;
use crate::request::launch::Request;
use crate::request::settings::Settings;

/// Every system has one of these.
const SYSTEM_FOLDERS: &[&str] = &["/bin", "/usr", "/.singularity.d"];

pub struct Inspection {
    pub facts: Facts,
    /// It was read from an OCI image's layers, and the source may have images for other processors too.
    pub is_from_layers: bool,
}

/// `name` is the image's lasting one.
pub fn describe(
    request: &Request,
    name: Option<&str>,
    data: &[Data],
    variables: &Variables,
    account: &Account,
    current: &[PathBuf],
    settings: &Settings,
) -> Job {
    let images = data.iter().map(|data| DataImage { tree: data.tree.clone(), identity: data.identity.clone() });
    let current = current.last().map_or(Path::new("/"), PathBuf::as_path);
    let python_path = variables.text("PYTHONPATH").map(str::to_owned);
    let home = account.home.as_deref();
    let own_home =
        request.files.home.as_ref().map(Bind::target).or(home).filter(|_| request.environment.hides_user_packages);
    let python_base = name.zip(own_home).map(|(name, home)| python::own_base(name, home));
    Job::new(request, images, Surroundings { current, home, python_path, python_base, binds: &settings.default_binds })
}

pub fn inspect(request: &Request, capabilities: &[Version], settings: &Settings) -> Result<Inspection> {
    host::require_named(request, settings)?;
    let (overlays, data) = launch::images::open_additions(request)?;
    let readable = pull::open_to_read(&request.image, &request.fetch, settings, excerpt::copy)?;
    let lasting_name = match &readable {
        Readable::Image(image) => launch::image_name::lasting(&request.image, image)?,
        Readable::Layers { .. } => launch::image_name::of_source(&pull::Source::parse(&request.image)?),
    };
    let (mut root, is_folder) = match readable {
        Readable::Image(image) => (Root::of(&image), matches!(image.root.storage, Storage::Directory)),
        Readable::Layers { tree, config, architecture } => {
            (Root { tree, oci_config: Some(config), architecture }, false)
        }
    };
    for overlay in &overlays {
        root.tree = image::stacked(root.tree, &overlay.volumes)?;
    }
    let variables = Variables::of_this_process();
    let (account, current) = (Account::of_caller(&variables), host::current_names(&variables));
    let job = describe(request, Some(&lasting_name), &data, &variables, &account, &current, settings);
    let view = View::new(root.tree.clone(), &job);
    let inspector = Inspector::new(&view, &root, &job, Depth::Full, capabilities);
    let (facts, _) = inspector.facts();

    let name = request.image.display();
    let has = |folder: &&str| image::find(&*root.tree, folder.as_ref(), Kind::Directory).is_ok_and(|it| it.is_some());
    let has_nothing = facts.consumers.is_empty() && facts.cpu_builds.is_empty() && facts.rocm_builds.is_empty();
    if is_folder && has_nothing && job.command.is_empty() && !SYSTEM_FOLDERS.iter().any(has) {
        bail!(
            message!("{name} is a folder, but no image: it has no /bin and no /usr")
                .hint("name an image file, or the top of an image's tree")
        );
    }
    if let Some(program) = job.command.first().map(Path::new).filter(|_| inspector.command.is_absent) {
        bail!(if program.components().count() > 1 {
            message!("{name} has no file {}", program.display())
                .hint("give a path in the image, or the --bind that brings it")
        } else {
            message!("{name} has no {} on its PATH", program.display()).hint("give its path in the image")
        });
    }
    if let Some(script) = &inspector.command.absent_script {
        bail!(
            message!("the script {script} is neither in {name} nor here")
                .hint("run the check where the job starts, with its --bind")
        );
    }
    let is_from_layers =
        matches!(pull::Source::parse(&request.image), Ok(pull::Source::Registry { .. } | pull::Source::Archive(_)));
    Ok(Inspection { facts, is_from_layers })
}
