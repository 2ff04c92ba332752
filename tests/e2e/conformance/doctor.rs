//! `berth doctor` tries real sandboxes, and leaves nothing behind.

use std::process::Stdio;

use rustix::process::Signal;
use tokio::io::{AsyncBufReadExt, BufReader};

use crate::support::{cli::*, engine::*, *};

const TRIED: [&str; 5] = [
    "a command runs, and reads and writes files",
    "a command is killed at the memory limit",
    "a command is held to the process limit",
    "a write fails at the disk limit",
    "the network is closed",
];

/// The doctor's instance has a name of its own, so its containers are found by their image.
fn containers_of(image: &OwnImage) -> Vec<String> {
    docker(&["ps", "--all", "--quiet", "--filter", &format!("ancestor={}", image.name)])
        .lines()
        .map(String::from)
        .collect()
}

#[tokio::test]
async fn it_tries_each_template_of_a_service_and_names_the_one_that_cannot_work() {
    let config = format!(
        "[templates.bash]\n[templates.ash]\nimage = '{BUSYBOX}'\n[templates.odd]\nruntime = 'absent'"
    );
    let service = Service::with(&config).await;
    let report = service.berth(&["doctor"]).await;
    let kernel = if host::is_gvisor() {
        "the sandbox has gVisor's kernel"
    } else {
        "the sandbox shares the host's kernel"
    };
    for template in ["bash", "ash"] {
        for words in TRIED.into_iter().chain([kernel]) {
            assert_has(&report.stdout, &format!("ok    its template {template}: {words}"));
        }
    }
    assert_has(&report.stdout, "FAIL  its template odd: ");
    assert_eq!((report.code, report.stdout.matches("FAIL").count()), (1, 1), "{}", report.stdout);
    assert_eq!(service.client().list().await.unwrap(), []);
    service.until_nothing_is_left().await;
}

#[tokio::test]
async fn with_no_service_it_leaves_nothing_even_if_it_is_interrupted() {
    let image = OwnImage::new(&[&format!("ENV UNIQUE={}", uuid::Uuid::new_v4())]);
    let home = Service::prepare(&format!("[templates.default]\nimage = '{}'\nwarm = 2", image.name));
    let doctor = || berth_in(home.folder(), &["doctor", "--config", "berth.toml", "--data-dir", "elsewhere"]);
    let report = finish(&mut doctor()).await.ok();
    TRIED.iter().for_each(|words| assert_has(&report, words));
    assert_has(&report, &format!("its disk limit is {}", host::disk_limit()));
    assert_eq!(containers_of(&image), [""; 0]);
    assert!(!home.path("elsewhere").exists() && !home.path(".local").exists());

    let mut interrupted = doctor().stderr(Stdio::null()).spawn().unwrap();
    let mut lines = BufReader::new(interrupted.stdout.take().unwrap()).lines();
    while !lines.next_line().await.unwrap().unwrap().contains("kernel") {}
    let labels = inspect(&containers_of(&image)[0])["Config"]["Labels"].take();
    let made = Labelled::instance(labels["berth.instance"].as_str().unwrap());
    signal(interrupted.id().unwrap(), Signal::TERM);
    assert_eq!(wait(interrupted).await.code, 143);
    assert_eq!((made.containers(), made.volumes()), (vec![], vec![]));
}
