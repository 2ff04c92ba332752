"""`read_file` shows images and documents, in a sandbox and in a folder alike. The model is scripted."""

import base64
import io
import re
import subprocess
from pathlib import Path

from conftest import BERTH
from PIL import Image

NAMES = [
    "photo.jpg",
    "report.pdf",
    "sales.xlsx",
    "plan.docx",
    "export.xls",
    "cut.pdf",
    "vast.xlsx",
    "bomb.docx",
    "zeros.xlsx",
    "contract.docx",
    "talk.pptx",
]


def test_documents_are_shown_and_hostile_ones_are_refused(service, sandbox, model_server, tmp_path):
    made = sandbox.run(["python", "-"], input=Path(__file__).with_name("make_documents.py").read_bytes())
    assert made.exit_code == 0, made.text
    assert sandbox.stat("photo.jpg").size_bytes > 900_000
    sandbox.download_tree("/workspace", tmp_path / "files")

    def read_all(place):
        turns, requests = [("read_file", {"file_path": name}) for name in NAMES], []
        turns.append(("grep", {"pattern": "华东地区"}))

        def script(request):
            requests.append(request)
            return turns.pop(0) if turns else "done"

        env = {**service.env, "OPENAI_BASE_URL": model_server(script)}
        command = [
            BERTH,
            "agent",
            "run",
            "--model=openai-chat:m",
            f"--data-dir={tmp_path / 'data'}",
            place,
            "go",
        ]
        run = subprocess.run(command, env=env, capture_output=True, text=True, check=False)
        assert run.stdout == "done\n", run.stderr
        return [each["content"] for each in requests[-1]["messages"][1:] if each["role"] != "assistant"]

    for place in (f"--sandbox={sandbox.key}", f"--dir={tmp_path / 'files'}"):
        _, attached, pdf, workbook, word, export, cut, vast, bomb, zeros, contract, talk, found = read_all(
            place
        )
        assert contract.endswith("which is not shown.]\n- Pay\n## Page footer\nConfidential")
        assert talk.endswith("@@\n## Slide 2\nPoint 2\n## Slide 10\nPoint 10")
        order = ["export.xls (read as GBK", "main.py", "In ignored files", "library.py", "Not searched"]
        assert re.search(".*".join(map(re.escape, order)), found, re.DOTALL), found
        assert "=SUM(C2:C2) (stored as 0)" in zeros
        photo = base64.b64decode(attached[1]["image_url"]["url"].partition(",")[2])
        assert len(photo) <= 1_000_000 and Image.open(io.BytesIO(photo)).size == (333, 2000)
        assert "## Page 1 of 3\nRevenue rose in São Paulo\n## Page 2 of 3\n[This page has no text" in pdf
        assert (
            '"销售", 3 rows\n1\tday\tregion\trevenue\n2\t2025-03-04\t华东\\n北\t12.5\n3\t\t\t=SUM(C2:C2)'
            in workbook
        )
        assert workbook.endswith('## Sheet "Notes", 3 rows\n3\t\tfine')
        assert word.endswith("@@\n# Plan\nR&D grows\nNorth\t7")
        assert "华东地区,12" in export and "read as GBK" in export
        assert cut.startswith("Error") and "damaged" in cut
        assert "cannot be" in vast and bomb.startswith("Error") and "cannot be shown" in bomb
