//! Machine files, in every encoding and format. What is accepted must be safe to give to ssh, and must read
//! the same after it is printed.

#![no_main]

use ringleader::launcher::MachineFile;
use ringleader::launcher::MachineFormat::{GnuParallel, GridEngine, Mpich, OpenMpi};
use ringleader_fuzz::sow;

ringleader_fuzz::fuzz_target!(init: sow("machine_file", seeds()), |bytes: &[u8]| {
    for format in [None, Some(Mpich), Some(OpenMpi), Some(GridEngine), Some(GnuParallel)] {
        match ringleader::fuzzing::machine_file(bytes, format) {
            Ok(file) => check(&file),
            Err(error) => assert!(!error.to_string().contains(char::is_control), "{error:?}"),
        }
    }
});

fn check(file: &MachineFile) {
    for machine in file.machines() {
        let bind = machine.bind_address().map(|it| it.0);
        for word in [Some(machine.host()), machine.user(), bind].into_iter().flatten() {
            let is_inert = |it: char| it.is_alphanumeric() || "._-@+:%".contains(it);
            assert!(!word.is_empty() && !word.starts_with('-') && word.chars().all(is_inert));
        }
        assert_ne!(machine.workers(), Some(0));
    }
    assert_eq!(&file.to_string().parse::<MachineFile>().unwrap(), file);
}

fn seeds() -> Vec<Vec<u8>> {
    let julia = "2*me@node1:22 10.0.0.1:9000 # one\r\nauto*[fe80::1%eth0]:22 ::1\nnode1\n";
    let mpi = "\u{feff}node2 slots = 4 max_slots=8\rNODE2 max-slots=auto\n";
    let wide = |unit: fn(u16) -> [u8; 2]| mpi.encode_utf16().flat_map(unit).collect();
    let others = [
        "2*d05-[08-10,15]n[1-2],login\nnode1:4\n",
        "node1:4 user=me ifhn=10.0.0.1 binding=rr\n",
        "node1 cpu=2 username=me port=22\nnode2\nnode2\nhead slots=0\n",
        "node1 4 all.q@node1 UNDEFINED\n",
        "@a+b/4/ssh -p 22 -l me node1,2/:\n",
    ];
    let narrow = [julia, mpi].into_iter().chain(others).map(Into::into);
    narrow.chain([wide(u16::to_le_bytes), wide(u16::to_be_bytes)]).collect()
}
