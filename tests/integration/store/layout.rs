//! Writes OCI layouts, for the images that no tool would write.

use std::path::PathBuf;

use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::support::*;

pub const MANIFEST: &str = "application/vnd.oci.image.manifest.v1+json";
pub const INDEX: &str = "application/vnd.oci.image.index.v1+json";

pub struct Layout<'a> {
    scratch: &'a Scratch,
    pub path: PathBuf,
}

pub fn digest(bytes: &[u8]) -> String {
    Sha256::digest(bytes).iter().fold("sha256:".to_owned(), |text, byte| format!("{text}{byte:02x}"))
}

pub fn native() -> &'static str {
    gpurun::native_architecture()
}

impl<'a> Layout<'a> {
    pub fn new(scratch: &'a Scratch, name: &str) -> Self {
        let path = scratch.mkdir(name);
        scratch.write(path.join("oci-layout"), r#"{"imageLayoutVersion":"1.0.0"}"#);
        Layout { scratch, path }
    }

    /// What skopeo and gpurun call the image after [`Layout::tag`].
    pub fn source(&self) -> String {
        format!("oci:{}:latest", self.path.display())
    }

    /// Returns the descriptor.
    pub fn blob(&self, media_type: &str, bytes: impl AsRef<[u8]>) -> Value {
        let (digest, size) = (digest(bytes.as_ref()), bytes.as_ref().len());
        self.scratch.write(self.path.join("blobs").join(digest.replace(':', "/")), bytes);
        json!({"mediaType": media_type, "digest": digest, "size": size})
    }

    pub fn manifest(&self, config: Value, layers: Vec<Value>) -> Value {
        self.blob(
            MANIFEST,
            json!({"schemaVersion": 2, "mediaType": MANIFEST, "config": config, "layers": layers}).to_string(),
        )
    }

    /// From plain tar archives and the configuration's `config` object.
    pub fn image(&self, architecture: &str, layers: &[Vec<u8>], config: Value) -> Value {
        let root = json!({"type": "layers", "diff_ids": Vec::from_iter(layers.iter().map(|layer| digest(layer)))});
        let config = json!({"architecture": architecture, "os": "linux", "config": config, "rootfs": root});
        let layers = layers.iter().map(|layer| self.blob("application/vnd.oci.image.layer.v1.tar", layer));
        let mut image =
            self.manifest(self.blob("application/vnd.oci.image.config.v1+json", config.to_string()), layers.collect());
        image["platform"] = json!({"architecture": architecture, "os": "linux"});
        image
    }

    pub fn index(&self, manifests: Vec<Value>) -> Value {
        self.blob(INDEX, json!({"schemaVersion": 2, "mediaType": INDEX, "manifests": manifests}).to_string())
    }

    /// Makes this the layout's one image.
    pub fn tag(&self, mut descriptor: Value) -> &Self {
        descriptor["annotations"] = json!({"org.opencontainers.image.ref.name": "latest"});
        self.scratch
            .write(self.path.join("index.json"), json!({"schemaVersion": 2, "manifests": [descriptor]}).to_string());
        self
    }
}

/// The output of `tar -c` with these arguments.
pub fn tar(scratch: &Scratch, arguments: &str) -> Vec<u8> {
    scratch.bash(format!("tar -c --owner=0 --group=0 {arguments}")).run().succeeds().stdout_bytes.clone()
}

/// A layer with the fixtures' busybox tree.
pub fn busybox(scratch: &Scratch) -> Vec<u8> {
    tar(scratch, r#"-C "$IMG/rootfs" ."#)
}

/// A layer of regular files.
pub fn files(files: &[(&str, &[u8])]) -> Vec<u8> {
    let mut builder = ::tar::Builder::new(Vec::new());
    for (path, content) in files {
        let mut header = ::tar::Header::new_gnu();
        header.set_mode(0o644);
        header.set_size(content.len() as u64);
        builder.append_data(&mut header, path, *content).unwrap();
    }
    builder.into_inner().unwrap()
}
