//! What is judged: an image's files, and a job's command line with the binds and variables of its launch.

use std::ffi::OsString;
use std::hash::{Hash, Hasher};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::format::tree::{Tree, tidy};
use crate::image::Image;
use crate::request::Action;
use crate::request::bind::Bind;
use crate::request::launch::Request;
use crate::request::overrides::Expansion;

/// The launch binds none of these as its current directory, and no program of the host's in them is the job's.
const SYSTEM_FOLDERS: &[&str] = &["/", "/etc", "/bin", "/sbin", "/lib", "/lib64", "/usr", "/var", "/opt", "/mnt"];

/// An image's files, with its overlays applied.
#[derive(Clone)]
pub struct Root {
    pub tree: Arc<dyn Tree>,
    /// For a tree that has no `/.singularity.d` to apply it.
    pub oci_config: Option<Vec<u8>>,
    /// OCI's name.
    pub architecture: Option<String>,
}

impl Root {
    pub fn of(image: &Image) -> Root {
        let architecture = image.architecture().map(str::to_owned);
        Root { tree: image.tree.clone(), oci_config: image.oci_config.clone(), architecture }
    }
}

#[derive(Clone, Default)]
pub struct Job {
    /// Empty where the image chooses the program.
    pub command: Vec<OsString>,
    /// What the runscript gets, where there is no command. A shell has neither.
    pub runscript_arguments: Option<Vec<OsString>>,
    /// The host's, which the image's own replace.
    pub inherited: Vec<(String, String)>,
    /// Those of `--env` and its kin, which replace the image's.
    pub overrides: Vec<(String, String, Expansion)>,
    /// The user's and the site's, in the order in which they are made.
    pub binds: Vec<Mount>,
    /// Folders of the host that the job sees unasked.
    pub shared: Vec<PathBuf>,
    /// Where the job starts.
    pub directory: PathBuf,
    /// The launch binds `directory` from the host.
    pub shares_directory: bool,
}

#[derive(Clone)]
pub struct Mount {
    /// On the host, or in `image`.
    pub source: PathBuf,
    pub image: Option<DataImage>,
    pub target: PathBuf,
}

#[derive(Clone)]
pub struct DataImage {
    pub tree: Arc<dyn Tree>,
    /// Changes with the content. A directory has none.
    pub identity: Option<String>,
}

/// What a launch takes from the machine that it starts on.
pub struct Surroundings<'a> {
    pub current: &'a Path,
    pub home: Option<&'a Path>,
    pub python_path: Option<String>,
    /// What stands in for `~/.local`, if the launch hides that from Python.
    pub python_base: Option<PathBuf>,
    /// The configuration's, each with its file.
    pub binds: &'a [(Bind, PathBuf)],
}

impl Job {
    /// `images` are those of the request's binds that name one.
    pub fn new(request: &Request, mut images: impl Iterator<Item = DataImage>, host: Surroundings) -> Job {
        let files = &request.files;
        let mount = |bind: &Bind, image: Option<DataImage>| Mount {
            source: match image {
                Some(_) => bind.image_directory.clone().unwrap_or("/".into()),
                None => host.current.join(&bind.source),
            },
            image,
            target: tidy(&host.current.join(bind.target())),
        };
        let mut binds: Vec<Mount> = files.home.iter().map(|home| mount(home, None)).collect();
        if !files.is_contained && !files.leaves_out("bind-paths") {
            binds.extend(host.binds.iter().map(|(bind, _)| mount(bind, None)));
        }
        binds.extend(files.binds.iter().map(|bind| mount(bind, if bind.is_image() { images.next() } else { None })));
        binds.sort_by_key(|bind| bind.target.components().count());

        let home = files.home.as_ref().map(Bind::target).or(host.home);
        let mut shared = Vec::new();
        if !files.is_contained && !files.leaves_out("tmp") {
            shared.extend(["/tmp", "/var/tmp"].map(PathBuf::from));
        }
        if !files.is_contained && !files.no_home && !files.leaves_out("home") && files.home.is_none() {
            shared.extend(home.map(Path::to_owned));
        }
        let directory = match (&files.start_directory, home) {
            (Some(chosen), _) => tidy(chosen),
            (None, Some(home)) if files.is_contained => home.to_owned(),
            (None, _) => host.current.to_owned(),
        };
        let is_bound = !files.is_contained && !files.leaves_out("cwd") && !is_system_folder(host.current);

        let mut inherited = Vec::from_iter(home.map(|home| ("HOME".to_owned(), home.to_string_lossy().into_owned())));
        if !request.environment.is_clean {
            inherited.extend(host.python_path.map(|value| ("PYTHONPATH".to_owned(), value)));
        }
        let is_local_bound = home.is_some_and(|home| binds.iter().any(|it| it.target.starts_with(home.join(".local"))));
        let python_base = host.python_base.filter(|_| !is_local_bound);
        inherited.extend(python_base.map(|base| ("PYTHONUSERBASE".to_owned(), base.to_string_lossy().into_owned())));
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        Job {
            command: request.action.command().to_vec(),
            runscript_arguments: if let Action::Run(words) = &request.action { Some(words.clone()) } else { None },
            inherited,
            overrides: request
                .environment
                .overrides
                .iter()
                .map(|(name, it)| (text(name), text(&it.value), it.expansion))
                .collect(),
            binds,
            shared,
            shares_directory: is_bound && directory == host.current,
            directory,
        }
    }

    /// The words that the user gave, whether to a command or to the runscript.
    pub fn words(&self) -> &[OsString] {
        self.runscript_arguments.as_deref().unwrap_or(&self.command)
    }

    /// Hashes all but the directory and the words after a command's first. `None` if a bind can change unseen.
    pub fn hash_setting(&self, hash: &mut impl Hasher) -> Option<()> {
        (self.command.first(), self.runscript_arguments.is_some(), &self.inherited, &self.shared).hash(hash);
        // Others, such as a rank's number, differ from launch to launch and choose no file.
        let is_about_files =
            |(name, value, _): &&(String, String, _)| name.starts_with("PYTHON") || value.contains('/');
        self.overrides
            .iter()
            .filter(is_about_files)
            .for_each(|(name, value, expansion)| (name, value, *expansion as u8).hash(hash));
        for Mount { source, image, target } in &self.binds {
            (source, target).hash(hash);
            if let Some(image) = image {
                image.identity.as_ref()?.hash(hash);
            }
        }
        Some(())
    }
}

pub fn is_system_folder(path: &Path) -> bool {
    SYSTEM_FOLDERS.iter().any(|folder| path == Path::new(folder))
}
