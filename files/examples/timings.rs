//! Prints the median time of each operation, in a scratch directory under `$TMPDIR`.

use std::time::Instant;

use berth_files::{Result, disk, tree};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let scratch = tempfile::tempdir()?;
    let project = scratch.path().join("project");
    let file = scratch.path().join("file");
    let content = "a line of thirty-two characters\n".repeat(127) + "needle\n";
    for index in 0..2000 {
        let path = project.join(format!("package{}/module{index}.py", index % 40));
        let start = if index % 100 == 0 { content.len() - 1024 } else { 0 };
        disk::write(&path, &content.as_bytes()[start..start + 1024])?;
    }
    report("write 4 KiB", 2000, || disk::write(&file, content.as_bytes()))?;
    report("read 100 lines", 2000, || disk::read(&file, 0, 100))?;
    report("edit 4 KiB", 2000, || disk::edit(&file, "needle", "needle", false))?;
    report("glob 2,000 files", 100, || disk::glob(&project, "**/*.py"))?;
    report("grep 2,000 files", 100, || disk::grep(&project, "needle", None, None))?;
    report("pack 2,000 files", 100, || tree::pack(&project, std::io::sink()))?;
    Ok(())
}

fn report<T>(name: &str, runs: usize, operation: impl Fn() -> Result<T>) -> Result<()> {
    let mut times = Vec::new();
    for _ in 0..runs {
        let start = Instant::now();
        operation()?;
        times.push(start.elapsed());
    }
    times.sort();
    println!("{name:<18}{:>10.1?}", times[runs / 2]);
    Ok(())
}
