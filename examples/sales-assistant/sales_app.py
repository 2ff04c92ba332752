"""Plays both people: a user who uploads a workbook, and the reviewer who decides whether its report is published."""

import getpass
import sys
from pathlib import Path

from berth_sandbox import AgentClient, Client, Decision, errors

workbook = sys.argv[1] if sys.argv[1:] else Path(__file__).with_name("sales.xlsx")
application = AgentClient()
_, users_token = Client().create_token(key="ada", expires_after=3600)
user = AgentClient(token=users_token)

id = user.create_thread().id
user.start(id, "Write the sales report from this workbook, and publish it.", attachments=[workbook])
while (thread := user.wait(id)).status == "waiting":
    try:
        user.resume(id, {approval.id: "approve" for approval in thread.approvals})
    except errors.BerthError as refusal:
        print(f"ada tries to approve: {refusal}")
    decisions: dict[str, Decision] = {}
    for approval in thread.approvals:
        answer = input(f"As the reviewer, allow {approval.tool} {approval.arguments}? [y/n] ")
        decisions[approval.id] = "approve" if answer == "y" else "reject"
    application.resume(id, decisions, reviewer=getpass.getuser())

print(thread.answer or thread.error)
for record in reversed(application.audit(thread=id)):
    print("audit:", record.action, record.tool, record.outcome, record.person)
sys.exit(thread.status != "finished")
