//! The ext reader, against what e2fsprogs writes.

use std::ops::ControlFlow;
use std::os::unix::fs::FileExt;

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestRunner};

use super::*;

#[test]
fn every_layout_of_mke2fs_reads_back() {
    require!(Program("mke2fs"), Program("setfattr"));
    let scratch = Scratch::new();
    let expected = describe_image(&varied_tree(&scratch));
    for options in [
        "-t ext2 -b 1024 -I 128 -O ^filetype",
        "-t ext3 -b 4096",
        "-t ext4 -b 1024 -O 64bit,meta_bg,^resize_inode -g 256",
        "-t ext4 -b 4096 -O bigalloc,ea_inode",
        "-t ext4 -b 65536",
    ] {
        // e2fsck builds the hash indexes.
        let make =
            format!("rm -f e.img; mke2fs -q -F {options} -N 2000 -d tree e.img 96M; e2fsck -fyD e.img || [ $? = 1 ]");
        scratch.bash(make).run().succeeds();
        assert_same_tree(&describe_image(&scratch.path("e.img")), &expected, options);
    }
}

#[test]
fn content_inside_inodes_reads_back() {
    require!(Program("mke2fs"), Program("setfattr"));
    let scratch = Scratch::new();
    let tree = varied_tree(&scratch);
    scratch.bash("rm -r tree/{sparse,many}; mke2fs -q -t ext4 -O inline_data -I 512 -d tree e.img 8M").run().succeeds();
    assert_same_tree(&describe_image(&scratch.path("e.img")), &describe_image(&tree), "inline_data");
}

#[test]
fn a_listing_goes_on_from_any_position() {
    require!(Fixtures);
    let tree = Image::open(&fixture("data.img")).unwrap().tree;
    let (mut names, mut position) = (Vec::new(), 0);
    for _ in 0..5 {
        let mut take_one = |entry: gpurun::Entry| {
            names.push((entry.name.to_owned(), entry.next));
            ControlFlow::Break(())
        };
        tree.list(tree.root(), position, &mut take_one).unwrap();
        position = names.last().unwrap().1;
    }
    assert_eq!(names.iter().map(|(name, _)| name).collect::<Vec<_>>(), ["lost+found", "sub", "top.txt"]);
}

#[test]
fn a_journal_gives_what_was_committed_and_not_revoked() {
    require!(Program("debugfs"));
    let script = r#"rm -rf tree e.img; mkdir tree
        for name in committed escaped revoked open; do printf %-1024s old > tree/$name; done
        printf %-1024s new > new; printf '\xc0\x3b\x39\x98%-1020s' new > magic
        mke2fs -q -b 1024 $1 -d tree e.img 8M; at() { debugfs -R "bmap $1 0" e.img; }
        printf '%s\n' "jo $2" "jw -b $(at committed) new" "jw -b $(at escaped) magic" "jw -b $(at revoked) new" \
            "jw -r $(at revoked)" "jw -c -b $(at open) new" jc | debugfs -w -f - e.img
        cp e.img replayed.img; e2fsck -y replayed.img || [ $? = 1 ]"#;
    let scratch = Scratch::new();
    for (layout, journal) in [("-t ext3", ""), ("-t ext4 -O 64bit", "-c -v 3"), ("-t ext4 -O ^64bit", "-c -v 2")] {
        scratch.bash(script).args([layout, journal]).run().succeeds();
        let tree = Image::open(&scratch.path("e.img")).unwrap().tree;
        let start = |name: &str| gpurun::read_file(&*tree, name.as_ref(), 1024).unwrap().unwrap()[..3].to_vec();
        assert_eq!(["committed", "revoked", "open"].map(start), [b"new", b"old", b"old"], "{layout}");
        assert_same_tree(
            &describe_image(&scratch.path("e.img")),
            &describe_image(&scratch.path("replayed.img")),
            layout,
        );
    }
}

/// Reads a bounded part of a tree that may have cycles, and counts the errors.
fn explore(tree: &dyn Tree) -> usize {
    let (mut pending, mut errors) = (vec![tree.root()], 0);
    for _ in 0..100 {
        let Some(id) = pending.pop() else { break };
        let outcome = tree.attributes(id).and_then(|attributes| match attributes.kind {
            Kind::Directory => gpurun::children(tree, id).map(|all| pending.extend(all.iter().map(|child| child.id))),
            Kind::Symlink => tree.read_link(id).map(drop),
            _ => tree.read_at(id, attributes.size / 2, &mut [0; 20_000]).map(drop),
        });
        errors += usize::from(outcome.is_err()) + usize::from(tree.xattrs(id).is_err());
    }
    errors
}

#[test]
fn damage_gives_errors_and_never_a_panic() {
    require!(Program("mke2fs"), Program("setfattr"));
    let scratch = Scratch::new();
    varied_tree(&scratch);
    scratch.bash("rm -r tree/{many,pipe}; truncate -s 30000 tree/hard; truncate -s 1M tree/sparse").run().succeeds();
    for layout in ["-t ext2", "-t ext4 -O ^has_journal,inline_data"] {
        scratch.bash("rm -f e.img; mke2fs -q -b 1024 -N 32 $1 -d tree e.img 256K").arg(layout).run().succeeds();
        let path = scratch.path("e.img");
        let (sound, file) = (fs::read(&path).unwrap(), fs::File::options().write(true).open(&path).unwrap());
        // Random bytes of the files' content tell nothing, and metadata is mostly small numbers.
        let places: Vec<usize> = (1024..sound.len() - 4).filter(|&at| sound[at] != 0 && sound[at + 3] == 0).collect();
        let changes = prop::collection::vec((prop::sample::select(places), 0..4usize, any::<u8>()), 1..6);
        let noticed = std::cell::Cell::new(0);
        let config = Config { cases: 600, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() };
        let outcome = TestRunner::new(config).run(&changes, |changes| {
            let mut bytes = sound.clone();
            changes.into_iter().for_each(|(at, shift, value)| bytes[at + shift] = value);
            file.write_all_at(&bytes, 0).unwrap();
            noticed.set(noticed.get() + Image::open(&path).map_or(1, |image| explore(&*image.tree).min(1)));
            Ok(())
        });
        outcome.unwrap();
        assert!(noticed.get() > 50, "only {} of the changes were noticed", noticed.get());
    }
}
