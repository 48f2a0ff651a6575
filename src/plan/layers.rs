//! The layers of the container's root, and where writes to it go.

use anyhow::{Context, Result, bail};
use nix::unistd::{AccessFlags, access};

use crate::image::{Image, Storage, Volume};
use crate::report::{self, message};
use crate::request::launch::LayerRequest;

pub struct Layers {
    pub root: Volume,
    /// The read-only layers over the root, lowest first.
    pub overlays: Vec<Volume>,
    pub writes: Writes,
}

pub enum Writes {
    Nowhere,
    /// Into the root itself, a directory or ext3.
    Root,
    Memory,
    Overlay(Volume),
}

impl Layers {
    /// Also lays the user's overlays over `image`, so that the rest of the plan sees what the job will.
    pub fn new(request: &LayerRequest, image: &mut Image) -> Result<Layers> {
        let mut overlays = image.overlays.clone();
        let mut writers: Vec<(String, Writes)> = Vec::new();
        if request.is_image_writable {
            writers.push(("--writable".into(), writes_to_image(&image.root, &mut overlays)?));
        }
        if request.has_memory_layer {
            writers.push(("--writable-tmpfs".into(), Writes::Memory));
        }
        for overlay in &request.overlays {
            let name = format!("--overlay {}", overlay.path.display());
            let mut volumes = Volume::open_overlay(&overlay.path).context("bad overlay")?;
            image.stack(&volumes)?;
            let can_be_written = |volume: &mut Volume| !matches!(volume.storage, Storage::Squashfs(_));
            if let Some(top) = volumes.pop_if(|top| !overlay.is_read_only && can_be_written(top) && may_write(top)) {
                writers.push((name, Writes::Overlay(top)));
            }
            overlays.extend(volumes);
        }
        if let [(first, _), (second, _), ..] = &writers[..] {
            bail!(
                message!("{first} and {second} are both writable, and only one layer can be")
                    .hint("add :ro to an overlay")
            );
        }
        let writes = writers.pop().map_or(Writes::Nowhere, |(_, writes)| writes);
        if matches!(writes, Writes::Root) && !overlays.is_empty() {
            bail!(
                message!("--writable cannot write to {} beneath an overlay", image.path.display())
                    .hint("leave one of them out")
            );
        }
        Ok(Layers { root: image.root.clone(), overlays, writes })
    }

    /// Whether the root takes overlayfs.
    pub fn is_stacked(&self) -> bool {
        !self.overlays.is_empty() || matches!(self.writes, Writes::Memory | Writes::Overlay(_))
    }
}

fn writes_to_image(root: &Volume, embedded: &mut Vec<Volume>) -> Result<Writes> {
    if let Some(overlay) = embedded.pop_if(|top| matches!(top.storage, Storage::Ext(_))) {
        return Ok(Writes::Overlay(overlay));
    }
    if matches!(root.storage, Storage::Squashfs(_)) {
        bail!(
            message!(
                "--writable cannot write to {}: it is a SquashFS image with no embedded overlay",
                root.path.display()
            )
            .hint("use --writable-tmpfs or --overlay, or make a directory of it with `gpurun build --sandbox`")
        );
    }
    Ok(Writes::Root)
}

fn may_write(volume: &Volume) -> bool {
    let refusal = access(&volume.path, AccessFlags::W_OK).err();
    if let Some(errno) = refusal {
        let path = volume.path.display();
        report::warning(message!("the overlay {path} is used read-only: {}", errno.desc()).hint("add :ro to say so"));
    }
    refusal.is_none()
}
