//! What ordinary programs expect of the machine that they run on.

use std::time::Duration;

use berth_client::{Command, DiskLimit, End, NoticeKind};

use crate::support::{engine::*, *};

#[tokio::test]
async fn the_default_image_has_what_generated_code_expects() {
    let service = Service::start().await;
    let sandbox = service.sandbox("default").await;
    let python = "import pandas, matplotlib.pyplot as plot, multiprocessing, scipy.stats, seaborn, requests, IPython\n\
                  import pypdf, pdfplumber, reportlab.pdfgen.canvas as canvas\n\
                  pandas.DataFrame({'a': [1]}).to_excel('t.xlsx'); pandas.read_excel('t.xlsx').to_parquet('t.parquet')\n\
                  plot.title('季度销售'); plot.savefig('t.png')\n\
                  page = canvas.Canvas('t.pdf'); page.drawString(50, 50, 'plum'); page.save()\n\
                  print(pandas.read_parquet('t.parquet').a[0], multiprocessing.Pool(2).map(abs, [-2]),\n\
                        pdfplumber.open('t.pdf').pages[0].extract_text())";
    // A missing glyph is a warning on stderr.
    assert_eq!(sandbox.run(Command::argv(["python", "-c", python])).await.unwrap().text(), "1 [2] plum\n");
    sh(&sandbox, "set -e; python3 -m venv --without-pip v; pip check; curl -V; rg -V").await;
    let everyday = r#"set -e; exec 2>&1
        git init -q r; cd r; echo a > f; git add f; git commit -qm Add; git log --format=%an
        echo b > f; git diff > ../change; git checkout -q f; patch -sp1 < ../change; zip -q f.zip f; unzip -p f.zip
        echo '{"name": "plum", "version": "1.0.0", "bin": {"plum": "main.js"}}' > package.json; jq -r .name package.json
        printf '#!/usr/bin/env node\nconsole.log("purple")' > main.js; npm install -g --offline . > /dev/null; plum
        file -b --mime-type ../t.pdf; pdftotext ../t.pdf - | head -1"#;
    assert_eq!(sh(&sandbox, everyday).await, "sandbox\nb\nplum\npurple\napplication/pdf\nplum\n");
}

#[tokio::test]
async fn a_program_learns_the_truth_about_itself_in_any_image() {
    let service = Service::start().await;
    let ask = "whoami; id -gn; echo $USER ~sandbox; hostname; nproc; cat /sys/devices/system/cpu/online";
    let answers = "sandbox\nsandbox\nsandbox /home/sandbox\nsandbox\n1\n0\n";
    let usual = service.sandbox("default").await;
    assert_eq!(sh(&usual, ask).await, answers);
    let python = "import os, socket; print(os.cpu_count(), socket.gethostbyname(socket.gethostname()) != '')";
    assert_eq!(sh(&usual, &format!("python -c \"{python}\"")).await, "1 True\n");
    // BusyBox's `nproc` counts the cores that it may run on, which are all of the host's.
    let bare = sh(&service.sandbox("busybox").await, &ask.replace("nproc", "echo 1")).await;
    assert_eq!(bare, answers);
    let thrown_away =
        cli::finish(&mut cli::berth_in(service.folder(), &["run", "--image", BUSYBOX, "-c", "whoami"])).await;
    assert_eq!(thrown_away.ok(), "sandbox\n");
}

#[tokio::test]
async fn the_memory_and_the_cores_are_the_sandboxs_own() {
    let service = Service::with(
        "[templates.default]\nmemory = '300MiB'\n[templates.admin]\nmemory = '300MiB'\nsudo = true",
    )
    .await;
    for template in ["default", "admin"] {
        let sandbox = service.sandbox(template).await;
        let ask = "free -m | awk '/Mem:/ {print $2}'; grep -c ^processor /proc/cpuinfo";
        assert_eq!(sh(&sandbox, ask).await, "300\n1\n");
        if host::is_gvisor() || host::disk_limit() == DiskLimit::Hard {
            let hold = "import time\nheld = b'x' * (150 << 20)\n\
                        while int(open('/proc/meminfo').read().split()[7]) > 150 << 10: time.sleep(0.05)";
            sh(&sandbox, &format!("python -c \"{hold}\"")).await;
        }
    }
}

#[tokio::test]
async fn temporary_files_are_on_the_disk_and_a_stop_empties_tmp() {
    for policy in ["auto", "watched"] {
        let template = format!("image = '{BUSYBOX}'\nmemory = '64MiB'\ndisk = '128MiB'");
        let service =
            Service::with(&format!("disk_limit = '{policy}'\n[templates.default]\n{template}")).await;
        let sandbox = service.sandbox("default").await;
        let write = "dd if=/dev/zero of=/tmp/large bs=1M count=80 && mkdir -m 0 /tmp/locked && echo kept > /var/tmp/note";
        sh(&sandbox, write).await;
        assert!(sandbox.usage().await.unwrap().disk_bytes >= 80 << 20);
        assert_told(
            &run(&sandbox, "for n in $(seq 1000); do head -c 1m /dev/zero > /tmp/$n || exit; done").await,
            NoticeKind::DiskLimit,
            "128 MiB",
        );
        sandbox.stop().await.unwrap();
        assert_eq!(
            sh(&sandbox, "ls -A /tmp; cat /var/tmp/note; stat -c %a /tmp /var/tmp").await,
            "kept\n1777\n1777\n"
        );
    }
}

#[tokio::test]
async fn output_that_is_on_its_way_is_not_lost() {
    let service = Service::start().await;
    let sandbox = service.sandbox("default").await;
    for _ in 0..20 {
        let result = run(&sandbox, "exec > >(tee log) 2>&1; echo why; exit 2").await;
        assert_eq!((result.text().as_str(), result.exit_code()), ("why\n", Some(2)));
    }
    assert_eq!(sh(&sandbox, "sleep 4000 & echo up").await, "up\n");
    let script = "python -c \"print('so far'); open('printed', 'w'); import time; time.sleep(4000)\"";
    let running = sandbox.run(Command::shell(script).id("slow").timeout(Duration::from_secs(4000)));
    let cancel = async {
        until_exists(&sandbox, "printed").await;
        sandbox.process("slow").cancel().await.unwrap();
    };
    let (result, ()) = tokio::join!(running, cancel);
    let result = result.unwrap();
    assert_eq!((result.text().as_str(), result.outcome.end), ("so far\n", End::Cancelled));
}
