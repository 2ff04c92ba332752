"""An investor says something in one thread, and a later thread finds it by a question in other words."""

from berth_sandbox import AgentClient

agents = AgentClient()


def ask(prompt: str) -> None:
    id = agents.create_thread("ada").id
    agents.start(id, prompt)
    thread = agents.wait(id)
    print(f"> {prompt}\n{thread.answer or thread.error}\n")


agents.write_memory(
    "ada",
    {
        "/memories/horizon.md": "Plans to retire in about twenty years.",
        "/memories/reports.md": "Likes short answers with one table.",
        "/memories/broker.md": "Holds an account with an online broker that charges for each trade.",
    },
)
ask("Remember that I refuse to own companies selling alcohol or tobacco.")
ask("Would a brewery like BREW suit my ethics? Have it researched.")

for match in agents.search_memory("ada", "Would a brewery suit my ethics?").matches:
    print(f"{match.score:.2f} {match.path}: {match.text}")
