//! Prints the GPUs that Slurm gives each node's workers. Its arguments are options for `srun`.

#![forbid(unsafe_code)]

use ringleader::launcher::Slurm;
use ringleader::{Cluster, task};

#[task]
fn gpus() -> String {
    std::env::var("CUDA_VISIBLE_DEVICES").unwrap_or_default()
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    ringleader::init();
    let slurm = Slurm::new().program(std::env::current_exe()?).args(std::env::args().skip(1));
    let hosts = slurm.hosts()?.into_iter().map(|host| host.workers(1));
    let cluster = Cluster::builder().connect_all(hosts).start()?;
    for worker in cluster.workers() {
        println!("{}={}", cluster.host_of(&worker)?, worker.call(gpus::job())?);
    }
    Ok(())
}
