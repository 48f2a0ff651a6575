//! `%files`, from the host and from earlier stages.

use super::{build, define};
use crate::support::*;

fn listing(scratch: &Scratch, folders: &str) -> Outcome {
    scratch.bash(format!("gpurun x.sif find {folders} ! -type d | LC_ALL=C sort")).run()
}

#[test]
fn files_land_where_cp_would_put_them() {
    require!(Fixtures);
    let scratch = Scratch::new();
    scratch.write("d/a", "a");
    scratch.write_executable("d/sub/b", "b");
    scratch.write("é, with space", "c");
    scratch.bash("ln -s a d/link").run().succeeds();
    let lines = "d /new/renamed\nd/sub /srv\nd/a /new/folder/ # comment\nd/*/b\nd/[al]* /new/many\nd/sub/. /new\n\"é, with space\" '/new/x y'";
    define(
        &scratch,
        &format!("%files\n{lines}\n%test\ntest -x /new/b -a ! -x /new/folder/a -a ! -L /new/renamed/link"),
    );
    build(&scratch, "").succeeds();
    listing(&scratch, "/new /srv /d").prints(
        "/d/sub/b\n/new/b\n/new/folder/a\n/new/many/a\n/new/many/link\n/new/renamed/a\n/new/renamed/link\n\
         /new/renamed/sub/b\n/new/x y\n/srv/sub/b\n",
    );
}

#[test]
fn a_later_stage_takes_only_what_it_copies_and_keeps_links() {
    require!(Fixtures);
    let scratch = Scratch::new();
    let first = "Stage: first\n%post\nmkdir -p /out/lib; echo built > /out/lib/real; ln -s real /out/lib/link; ln -s /out /way; chmod 0 /out/lib/real";
    let second = format!(
        "Bootstrap: localimage\nFrom: {}\n%files from first\n/way/l* /srv/\n/applink/keep.txt /srv",
        fixture("rootfs").display()
    );
    define(&scratch, &format!("{first}\n{second}\n%post\nreadlink /srv/lib/link; cat /srv/lib/link; test ! -e /out"));
    build(&scratch, "").prints("real\nbuilt\n");
    listing(&scratch, "/srv").prints("/srv/keep.txt\n/srv/lib/link\n/srv/lib/real\n");
}

#[test]
fn an_images_links_never_lead_a_build_to_the_host() {
    require!(Fixtures);
    let scratch = Scratch::new();
    let host = scratch.write("host/file", "untouched").parent().unwrap().display().to_string();
    scratch.write("d/way/file", "copied");
    let setup = format!(
        "cd $APPTAINER_ROOTFS; ln -s {host} way; ln -s ../../../../../../../../..{host} srv/way
        ln -sf {host}/file .singularity.d/runscript; ln -sf {host}/file .singularity.d/labels.json"
    );
    define(
        &scratch,
        &format!(
            "%setup\n{setup}\n%files\nd/way/file /way/\nd/. /srv\nd/way/file ../../../../../../../..{host}/new\n%runscript\ntrue"
        ),
    );
    build(&scratch, "").succeeds();
    scratch.bash("ls host; cat host/file").run().prints("file\nuntouched");

    define(
        &scratch,
        &format!("Stage: a\n%setup\nln -s {host} $APPTAINER_ROOTFS/way\nBootstrap: scratch\n%files from a\n/way/* /"),
    );
    build(&scratch, "--force").exits(255).stderr_has("line 8: /way/* is not in that stage");
}

#[test]
fn copying_the_current_directory_leaves_the_build_out_and_a_loop_is_refused() {
    require!(Fixtures);
    let scratch = Scratch::new();
    define(&scratch, "%files\n. /app");
    build(&scratch, "").succeeds();
    listing(&scratch, "/app").prints("/app/x.def\n");
    scratch.bash("ln -s . loop").run().succeeds();
    build(&scratch, "--force").exits(255).stderr_has("leads back to a folder above it");
}

#[test]
fn read_only_folders_and_unreadable_files_do_not_stop_a_build() {
    require!(Fixtures);
    let scratch = Scratch::new();
    scratch.write("tool", "new");
    define(
        &scratch,
        "%setup\ncd $APPTAINER_ROOTFS; echo s > etc/shadow; chmod 0 etc/shadow; chmod 555 usr/bin .\n%files\ntool /usr/bin\n%post\ntrue",
    );
    let script = "gpurun x.sif stat -c %a /usr/bin/tool /etc/shadow";
    build(&scratch, "").succeeds();
    scratch.bash(script).run().prints("644\n0\n");
    build(&scratch, "--force --fix-perms").succeeds();
    scratch.bash(script).run().prints("644\n600\n");
}
