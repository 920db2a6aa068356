//! The machine files of other tools, and Slurm's lists of hosts.

use ringleader::launcher::MachineFormat::{self, *};
use ringleader::launcher::{MachineFile, Ssh};

use crate::common::*;
use crate::launchers::own_executable;

/// The entries on one line. They must read the same after they are printed.
#[track_caller]
fn entries(text: &str, format: MachineFormat) -> String {
    watchdog();
    let file = MachineFile::parse_as(text, format).unwrap();
    let again: MachineFile = file.to_string().parse().unwrap();
    assert!(again == file && again.warnings().is_empty() && file.warnings().is_empty());
    file.to_string().trim_end().replace('\n', "; ")
}

#[track_caller]
fn assert_refused(format: MachineFormat, cases: &[(&str, &str)]) {
    for (line, expected) in cases {
        let part = format!("machine file:1: expected {expected}");
        fails(MachineFile::parse_as(line, format), ErrorKind::Invalid, &[&part]);
    }
}

#[test]
fn mpich_has_a_count_after_the_colon() {
    let text =
        "a:4 # four\nb\nc:2 user=me binding=user:0,1\nd:2 ifhn=10.0.0.4\na:2\n[::1]:3\n[::2]";
    assert_eq!(entries(text, Mpich), "6*a; 1*b; 2*me@c; 2*d 10.0.0.4; 3*[::1]; 1*[::2]");
    assert_refused(Mpich, &[("a:0", "a count"), ("a:", "a count"), ("a slots=2", "`user=`")]);
    assert_refused(Mpich, &[("a ifhn=10", "a bind address")]);
}

#[test]
fn open_mpi_gives_a_bare_host_a_worker_for_each_cpu_unless_it_is_repeated() {
    let text = "head slots=0\na\nb\nb\nb\nc slots=2 max-slots=8\nc\nd max_slots=4\n\
        me@e cpu=2\nf count = 2 username=me port=24";
    assert_eq!(entries(text, OpenMpi), "auto*a; 3*b; 3*c; 4*d; 2*me@e; 2*me@f:24");
    let mistakes =
        [("a:4", "a host with no"), ("a slots=1 cpu=1", "only one"), ("^a", "a host name")];
    assert_refused(OpenMpi, &mistakes);
}

#[test]
fn grid_engine_has_a_count_and_a_queue() {
    let text =
        "a.example.org 4 all.q@a.example.org UNDEFINED\nb 2 all.q@b 0,0:0,1\nb 1 long.q@b <NULL>";
    assert_eq!(entries(text, GridEngine), "4*a.example.org; 3*b");
    assert_refused(GridEngine, &[("a", "a count"), ("a all.q", "a count")]);
}

#[test]
fn gnu_parallel_has_a_count_before_the_slash_and_takes_a_login_once() {
    let text = "# logins\n15/a\nme@b:2222 # all of it\n:\n@web+db/2/ssh -p 24 -l me c\n@web/d\n\
        2/e, 3/f\n4/e\nf\nd";
    assert_eq!(
        entries(text, GnuParallel),
        "15*a; auto*me@b:2222; auto*:; 2*me@c:24; auto*d; 4*e; 3*f"
    );
    let mistakes = [
        ("0/a", "a count"),
        ("..", "a host, not another file"),
        ("6//usr/bin/myssh a", "a host, or `ssh`"),
        ("ssh -oProxyCommand=true a", "`-p PORT`"),
        ("::1#2222", "a host name"),
    ];
    assert_refused(GnuParallel, &mistakes);
    let refused = MachineFile::parse_as("me:sesame@a", GnuParallel);
    assert!(!fails(refused, ErrorKind::Invalid, &["password"]).to_string().contains("sesame"));
}

#[test]
fn the_colon_of_gnu_parallel_is_this_host_without_ssh() {
    let file = MachineFile::parse_as("2/:", GnuParallel).unwrap();
    let hosts = Ssh::new().client("/no/such/ssh").program(own_executable()).hosts(&file);
    let cluster = local(0).connect_all(hosts).start().unwrap();
    let sums: Vec<_> =
        cluster.workers().iter().map(|it| it.call(add::job(1, 2)).unwrap()).collect();
    assert_eq!(sums, [3, 3]);
}

#[test]
fn a_format_is_named_as_people_spell_it() {
    watchdog();
    for format in [Julia, Mpich, OpenMpi, GridEngine, GnuParallel] {
        assert_eq!(format.to_string().parse::<MachineFormat>().unwrap(), format);
    }
    assert_eq!(["OpenMPI", " Open MPI", "open_mpi"].map(|it| it.parse().ok()), [Some(OpenMpi); 3]);
    fails("pbs".parse::<MachineFormat>(), ErrorKind::Invalid, &["mpich, open-mpi", "\"pbs\""]);
}

#[test]
fn a_low_port_of_a_bare_host_is_still_a_port_but_gets_a_warning() {
    watchdog();
    let file: MachineFile = "a:22\nnode1:4\nnode2:1023".parse().unwrap();
    assert_eq!(file.to_string(), "1*a:22\n1*node1:4\n1*node2:1023\n");
    let [warning] = file.warnings() else { panic!("{file:?}") };
    assert_mentions(warning, &[":2: `node1:4`", "port 4", "MPICH", "RINGLEADER_MACHINE_FORMAT"]);
    let count = |line: &str| line.parse::<MachineFile>().unwrap().warnings().len();
    assert_eq!(count("a:1023"), 1);
    let meant = ["a:22", "a:1024", "1*a:4", "me@a:4", "a:4 slots=1", "a:4 10.0.0.1"];
    assert_eq!(meant.map(count), [0; 6]);
    assert_eq!(entries("a:4", Julia), "1*a:4");
}

#[test]
fn a_list_of_slurm_stands_for_its_hosts() {
    assert_eq!(entries("d05-[41-42],login", Julia), "1*d05-41; 1*d05-42; 1*login");
    assert_eq!(
        entries("2*me@n[08-10,7]:24", Julia),
        "2*me@n08:24; 2*me@n09:24; 2*me@n10:24; 2*me@n7:24"
    );
    assert_eq!(entries("r[1-2]n[9-10]", Julia), "1*r1n9; 1*r1n10; 1*r2n9; 1*r2n10");
    assert_eq!(entries("10.0.0.[1-2],[::1]:24", Julia), "1*10.0.0.1; 1*10.0.0.2; 1*[::1]:24");
    assert_eq!(entries("n[1-2]:4,m:2", Mpich), "4*n1; 4*n2; 2*m");
    assert_eq!(entries("n[1-2] slots=4", OpenMpi), "4*n1; 4*n2");
    assert_eq!(entries("2/n[1,3],m", GnuParallel), "2*n1; 2*n3; auto*m");
    let mistakes = [
        ("n[2-1]", "a number or a rising range"),
        ("n[]", "a number or a rising range"),
        ("n[a-c]", "a number or a rising range"),
        ("n[1-2", "a host name"),
        ("n1-2]", "a host name"),
        ("n[1-2];x", "a host name"),
        ("a,,b", "a host name or address, found nothing"),
        ("node1,4", "a host name on each side of a comma"),
    ];
    assert_refused(Julia, &mistakes);
}

#[test]
fn the_ranges_of_a_file_stand_for_65536_hosts() {
    capped(|| {
        let most = "r[1-255]n[1-256]\nm[1-256]";
        assert_eq!(most.parse::<MachineFile>().unwrap().machines().len(), 65_536);
        for text in [&format!("{most}\nx[1]"), "n[0-18446744073709551615]", &"n[1-99]".repeat(20)] {
            fails(text.parse::<MachineFile>(), ErrorKind::Invalid, &["at most 65536 hosts"]);
        }
    });
}
