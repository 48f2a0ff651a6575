//! The reader against what mksquashfs writes.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::ops::ControlFlow;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;
use std::sync::Arc;

use gpurun::{Kind, NodeId, Region, Squashfs, Tree};

use super::sample::{bytes, mksquashfs, write_tree};

fn open(image: &Path) -> io::Result<Squashfs> {
    let file = File::open(image)?;
    Squashfs::open(Region { length: file.metadata()?.len(), start: 0, file: Arc::new(file) })
}

fn find(tree: &Squashfs, name: &str) -> NodeId {
    tree.lookup(tree.root(), name.as_ref()).unwrap().unwrap()
}

fn assert_same(tree: &Squashfs, id: NodeId, path: &Path) {
    let (expected, found) = (fs::symlink_metadata(path).unwrap(), tree.attributes(id).unwrap());
    assert_eq!((found.permissions, found.modified), (expected.mode() as u16 & 0o7777, expected.mtime()), "{path:?}");
    let value = |name| xattr::get(path, name).unwrap().unwrap();
    let names: Vec<_> = xattr::list(path).unwrap().collect();
    let mut expected_xattrs: Vec<_> = names.iter().map(|name| (name.clone(), value(name))).collect();
    let mut xattrs = tree.xattrs(id).unwrap();
    expected_xattrs.sort();
    xattrs.sort();
    assert_eq!(xattrs, expected_xattrs, "{path:?}");
    match found.kind {
        Kind::File => {
            assert_eq!((found.size, u64::from(found.links)), (expected.len(), expected.nlink()), "{path:?}");
            let mut content = vec![1; found.size as usize + 1];
            let mut filled = 0;
            for chunk in content.chunks_mut(70_001) {
                filled += tree.read_at(id, filled as u64, chunk).unwrap();
            }
            assert!(content[..filled] == fs::read(path).unwrap(), "{path:?} differs");
        }
        Kind::Symlink => assert_eq!(tree.read_link(id).unwrap(), fs::read_link(path).unwrap()),
        Kind::Directory => assert_same_listing(tree, id, path),
        other => assert_eq!((other, path.ends_with("fifo")), (Kind::Fifo, true)),
    }
}

/// Lists in short batches, as the kernel does.
fn assert_same_listing(tree: &Squashfs, id: NodeId, path: &Path) {
    let (mut entries, mut position) = (Vec::new(), 0);
    loop {
        let before = entries.len();
        tree.list(id, position, &mut |entry| {
            entries.push((entry.name.to_owned(), entry.id));
            position = entry.next;
            if entries.len() % 97 == 0 { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        })
        .unwrap();
        if entries.len() == before {
            break;
        }
    }
    let mut expected: Vec<_> = fs::read_dir(path).unwrap().map(|entry| entry.unwrap().file_name()).collect();
    expected.sort();
    assert!(entries.iter().map(|(name, _)| name).eq(&expected), "{path:?} lists other names");
    for (name, child) in entries.iter().step_by(1 + entries.len() / 100) {
        assert_eq!(tree.lookup(id, name).unwrap(), Some(*child), "{name:?}");
        assert_same(tree, *child, &path.join(name));
    }
    for missing in ["!", "entry-with-a-long-name-77x", "\u{10ffff}"] {
        assert_eq!(tree.lookup(id, missing.as_ref()).unwrap(), None);
    }
}

fn assert_reads_back(option_sets: &[&str]) {
    let scratch = tempfile::tempdir().unwrap();
    let (source, image) = (scratch.path().join("tree"), scratch.path().join("image"));
    write_tree(&source);
    for options in option_sets {
        println!("mksquashfs {options}");
        mksquashfs(&source, &image, &options.split(' ').collect::<Vec<_>>());
        let tree = open(&image).unwrap();
        assert_same(&tree, tree.root(), &source);
    }
}

#[test]
fn every_codec_reads_back() {
    assert_reads_back(&[
        "-comp gzip",
        "-comp gzip -Xwindow-size 9 -Xstrategy huffman_only,fixed",
        "-comp zstd -Xcompression-level 3",
        "-comp xz -Xbcj x86,arm",
        "-comp lz4 -Xhc",
        "-comp lzo",
        "-comp lzma",
    ]);
}

#[test]
fn every_block_size_reads_back() {
    let options: Vec<String> = (12..=20).map(|log| format!("-comp lz4 -b {}", 1 << log)).collect();
    assert_reads_back(&options.iter().map(String::as_str).collect::<Vec<_>>());
}

#[test]
fn every_layout_reads_back() {
    assert_reads_back(&[
        "-noI -noD -noF -noX",
        "-comp lz4 -no-fragments",
        "-comp lz4 -always-use-fragments -b 4096",
        "-comp lz4 -no-sparse -no-duplicates -no-exports -nopad",
    ]);
}

#[test]
fn hard_links_share_an_id_and_devices_keep_their_numbers() {
    let scratch = tempfile::tempdir().unwrap();
    let (source, image) = (scratch.path().join("tree"), scratch.path().join("image"));
    fs::create_dir(&source).unwrap();
    fs::write(source.join("one"), "x").unwrap();
    fs::hard_link(source.join("one"), source.join("two")).unwrap();
    mksquashfs(&source, &image, &["-p", "gpu c 666 0 0 195 300", "-p", "disk b 600 0 0 8 1"]);
    let tree = open(&image).unwrap();
    assert_eq!(find(&tree, "one"), find(&tree, "two"));
    let device = |name| tree.attributes(find(&tree, name)).map(|found| (found.kind, found.device)).unwrap();
    assert_eq!(device("gpu"), (Kind::CharacterDevice, libc::makedev(195, 300)));
    assert_eq!(device("disk"), (Kind::BlockDevice, libc::makedev(8, 1)));
}

#[test]
fn a_file_past_4_gibibytes_reads_at_any_offset() {
    let scratch = tempfile::tempdir().unwrap();
    let (source, image) = (scratch.path().join("tree"), scratch.path().join("image"));
    fs::create_dir(&source).unwrap();
    let offsets = [0, (1 << 32) - 3, (1 << 32) + 3_000_000];
    let file = File::create(source.join("large")).unwrap();
    offsets.iter().for_each(|offset: &u64| file.write_all_at(&offset.to_be_bytes(), *offset).unwrap());
    mksquashfs(&source, &image, &["-comp", "lz4", "-b", "1M"]);
    let tree = open(&image).unwrap();
    for offset in offsets {
        let mut found = [1; 8];
        assert_eq!(tree.read_at(find(&tree, "large"), offset, &mut found).unwrap(), 8);
        assert_eq!(found, offset.to_be_bytes());
    }
}

#[test]
fn a_cut_short_file_system_gives_both_sizes() {
    let scratch = tempfile::tempdir().unwrap();
    let (source, image) = (scratch.path().join("tree"), scratch.path().join("image"));
    fs::create_dir(&source).unwrap();
    fs::write(source.join("noise"), bytes(1, 9000, 256)).unwrap();
    mksquashfs(&source, &image, &["-nopad"]);
    let whole = fs::metadata(&image).unwrap().len();
    File::options().write(true).open(&image).unwrap().set_len(5000).unwrap();
    let error = open(&image).err().unwrap();
    assert_eq!(error.kind(), ErrorKind::UnexpectedEof);
    assert!(error.to_string().ends_with(&format!("should have {whole} bytes, but has 5000")), "{error}");
}

fn visit_all(tree: &Squashfs, id: NodeId, depth: u32) -> io::Result<()> {
    tree.xattrs(id)?;
    match tree.attributes(id)? {
        found if found.kind == Kind::File => tree.read_at(id, found.size / 2, &mut [0; 9000]).map(drop),
        found if found.kind == Kind::Symlink => tree.read_link(id).map(drop),
        found if found.kind == Kind::Directory && depth < 3 => {
            let mut names = Vec::new();
            tree.list(id, 0, &mut |entry| {
                names.push(entry.name.to_owned());
                ControlFlow::Continue(())
            })?;
            names.iter().try_for_each(|name| tree.lookup(id, name)?.map_or(Ok(()), |id| visit_all(tree, id, depth + 1)))
        }
        _ => Ok(()),
    }
}

#[test]
fn damage_to_any_byte_of_the_tables_is_an_error_or_harmless() {
    let scratch = tempfile::tempdir().unwrap();
    let (source, image) = (scratch.path().join("tree"), scratch.path().join("image"));
    fs::create_dir_all(source.join("folder")).unwrap();
    fs::write(source.join("folder/file"), [b'a'; 9000]).unwrap();
    xattr::set(source.join("folder/file"), "user.key", b"value").unwrap();
    std::os::unix::fs::symlink("folder", source.join("link")).unwrap();
    mksquashfs(&source, &image, &["-noI", "-noX", "-nopad", "-b", "4096", "-always-use-fragments"]);
    let (intact, file) = (fs::read(&image).unwrap(), File::options().write(true).open(&image).unwrap());
    let mut errors = 0;
    for (position, &byte) in intact.iter().enumerate() {
        for wrong in [0, 0xff, byte ^ 1, byte ^ 0x80, byte] {
            file.write_all_at(&[wrong], position as u64).unwrap();
            let outcome = open(&image).and_then(|tree| visit_all(&tree, tree.root(), 0));
            assert!(outcome.is_ok() || wrong != byte);
            errors += usize::from(outcome.is_err());
        }
    }
    assert!(errors > intact.len(), "only {errors} errors");
}

#[test]
fn a_long_file_is_read_in_far_fewer_requests_than_it_has_blocks() {
    let scratch = tempfile::tempdir().unwrap();
    let (source, image) = (scratch.path().join("tree"), scratch.path().join("image"));
    fs::create_dir(&source).unwrap();
    fs::write(source.join("long"), bytes(1, 4096 * 2000, 256)).unwrap();
    mksquashfs(&source, &image, &["-comp", "lz4", "-b", "4096"]);
    let requests = || -> u64 {
        let counters = fs::read_to_string("/proc/thread-self/io").unwrap();
        counters.lines().find_map(|line| line.strip_prefix("syscr: ")).unwrap().parse().unwrap()
    };
    let (tree, before) = (open(&image).unwrap(), requests());
    for block in 0..2000 {
        assert_eq!(tree.read_at(find(&tree, "long"), block * 4096, &mut [0; 4096]).unwrap(), 4096);
    }
    assert!(requests() - before < 100);
}
