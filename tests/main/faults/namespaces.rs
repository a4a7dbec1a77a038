//! A private network and private mounts for a test, which need no root.

use std::env;
use std::process::Command;

use crate::harness::{Outcome, Process};

const INSIDE: &str = "COLLET_TEST_IN_NAMESPACES";

/// Runs `body` as the root of new user, network and mount namespaces. A process with threads cannot enter those, so
/// this starts the test binary again for the one test, whose full `name` it must be given.
pub async fn isolated(name: &str, body: impl Future<Output = ()>) {
    if env::var_os(INSIDE).is_some() {
        run("ip link set lo up").await;
        return body.await;
    }
    let mut command = Command::new("unshare");
    command.args(["--map-root-user", "--net", "--mount"]).arg(env::current_exe().unwrap());
    let output =
        tokio::process::Command::from(command).args(["--exact", name]).env(INSIDE, "1").output().await.unwrap();
    let (stdout, stderr) = (String::from_utf8_lossy(&output.stdout), String::from_utf8_lossy(&output.stderr));
    assert!(stdout.contains("running 1 test"), "{name} needs unprivileged user namespaces: {stderr}{stdout}");
    assert!(output.status.success(), "{stdout}{stderr}");
}

/// Runs a shell command that changes the network or the mounts.
pub async fn run(script: &str) {
    assert!(env::var_os(INSIDE).is_some(), "this would change the machine: {script}");
    let mut command = Command::new("sh");
    command.args(["-ec", script]);
    Outcome::of(command).await.success();
}

/// Another machine, at the far end of a virtual cable.
pub struct Host {
    /// Keeps the host's network namespace alive.
    _keeper: Process,
    enter: String,
    /// The address of this end of the cable, a second one of it, and the address of the far end.
    pub near: String,
    pub near_alias: String,
    pub far: String,
}

impl Host {
    /// Hosts that exist together need different `subnet`s.
    pub async fn new(subnet: u8) -> Self {
        let mut command = Command::new("unshare");
        command.args(["--net", "sh", "-c", "echo the host is up >&2; exec sleep infinity"]);
        let mut keeper = Process::spawn(command, "host");
        keeper.logged("the host is up").await;
        let [near, near_alias, far] = [1, 2, 3].map(|last| format!("10.0.{subnet}.{last}"));
        let (id, cable) = (keeper.id(), format!("cable{subnet}"));
        run(&format!(
            "ip link add name {cable} type veth peer name cable netns {id}
             ip address add {near}/24 dev {cable}
             ip address add {near_alias}/24 dev {cable}
             ip link set {cable} up"
        ))
        .await;
        let host = Self { _keeper: keeper, enter: format!("--net=/proc/{id}/ns/net"), near, near_alias, far };
        host.ip(&format!("address add {}/24 dev cable", host.far)).await;
        host.ip("link set lo up").await;
        host.ip("link set cable up").await;
        host
    }

    /// Put before a command, runs it on the host.
    pub fn wrapper(&self) -> [&str; 2] {
        ["nsenter", &self.enter]
    }

    /// Runs the `ip` command on the host.
    pub async fn ip(&self, arguments: &str) {
        run(&format!("nsenter {} ip {arguments}", self.enter)).await;
    }
}
