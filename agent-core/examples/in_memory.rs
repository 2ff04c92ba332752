//! One prompt on a thread whose checkpoints stay in memory. `scripts/bench harness` times its steps.
//!
//! ```sh
//! cargo run -p agent-core --example in_memory -- anthropic:NAME "Write a haiku to /haiku.txt."
//! ```

use agent_core::{Agent, ApiModel, Context, InMemory, Message, Status, Thread};

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut args = std::env::args().skip(1);
    let (model, prompt) = args.next().zip(args.next()).ok_or("usage: in_memory PROVIDER:NAME PROMPT")?;
    let agent = Agent::builder(ApiModel::new(model)?).build()?;

    let mut thread = Thread::open(InMemory::new(), "example").await?;
    thread.state_mut().prompt(Message::user(prompt));
    match thread.run(&agent, &Context::new()).await? {
        Status::Finished => println!("{}", thread.state().answer().unwrap_or_default()),
        status => return Err(format!("the run ended with no answer: {status:?}").into()),
    }
    Ok(())
}
