//! Paths, identities and merged layers.

use std::os::unix::fs::FileExt;

use gpurun::Volume;

use super::*;

#[test]
fn paths_resolve_inside_the_image_and_never_on_the_host() {
    let scratch = Scratch::new();
    let secret = scratch.write("secret", "host");
    scratch.write("root/usr/lib/file", "image");
    let links = "cd root; ln -s usr/lib lib; ln -s /usr absolute; ln -s ../../../.. usr/up; ln -s loop loop
        ln -s $W/secret host; ln -s ../secret outside; ln -s /new/place dangling";
    scratch.bash(links).run().succeeds();
    let tree = Image::open(&scratch.path("root")).unwrap().tree;
    for (path, expected, exists) in [
        ("/lib/file", "/usr/lib/file", true),
        ("lib/../lib/./file", "/usr/lib/file", true),
        ("/absolute/up/usr", "/usr", true),
        ("/..", "/", true),
        ("/dangling/below", "/new/place/below", false),
        ("/lib/file/below", "/usr/lib/file/below", false),
        ("/outside", "/secret", false),
        ("/host", secret.to_str().unwrap(), false),
    ] {
        let resolved = gpurun::resolve(&*tree, path.as_ref()).unwrap();
        assert_eq!((resolved.path.to_str().unwrap(), resolved.node.is_some()), (expected, exists), "{path}");
    }
    assert_eq!(gpurun::resolve(&*tree, "/loop".as_ref()).err().unwrap().raw_os_error(), Some(libc::ELOOP));
    assert_eq!(gpurun::read_file(&*tree, "/lib/file".as_ref(), 5).unwrap().unwrap(), b"image");
    assert!(gpurun::read_file(&*tree, "/lib/file".as_ref(), 4).is_err());
    assert_eq!(gpurun::read_file(&*tree, "/lib".as_ref(), 5).unwrap(), None);
}

#[test]
fn an_identity_ignores_the_path_and_notices_a_change_in_place() {
    require!(Fixtures);
    let scratch = Scratch::new();
    let path = scratch.copy(fixture("plain.sif"), "x.sif");
    std::os::unix::fs::symlink(&path, scratch.path("link")).unwrap();
    let identity = |name: &str| Image::open(&scratch.path(name)).unwrap().root.identity().unwrap();
    let before = identity("x.sif");
    assert_eq!(identity("link"), before);

    let file = fs::File::options().write(true).open(&path).unwrap();
    let modified = file.metadata().unwrap().modified().unwrap();
    wait_until("the identity to change, though the size and the time of modification do not", || {
        file.write_all_at(b"changed", 500_000).and_then(|()| file.set_modified(modified)).unwrap();
        identity("x.sif") != before
    });
    assert_eq!(Image::open(&fixture("rootfs")).unwrap().root.identity(), None);
}

#[test]
fn the_merged_tree_is_what_a_job_sees() {
    require!(Fixtures);
    let scratch = Scratch::new();
    scratch.mkdir("ov");
    let change = "cd /opt; rm app/keep.txt; rm -r tools app/file.txt; mkdir tools app/file.txt; touch tools/new; find /opt | sort";
    let seen = scratch.gpurun(["-o", "ov"]).arg(fixture("plain.sif")).args(["sh", "-c", change]).run();
    let mut image = Image::open(&fixture("plain.sif")).unwrap();
    image.stack(&Volume::open_overlay(&scratch.path("ov")).unwrap()).unwrap();
    let lines = describe(&*image.tree, "/opt".as_ref()).unwrap();
    let paths: String = lines.iter().map(|line| format!("{}\n", line.split('"').nth(1).unwrap())).collect();
    seen.prints(format!("/opt\n{paths}")).stdout_lacks("hiddentool");
}
