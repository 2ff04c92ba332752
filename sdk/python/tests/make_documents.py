"""Runs in a sandbox, and writes files with the libraries that people's own files come from."""

import datetime
import os
import random
import re
import zipfile

import openpyxl
from PIL import Image
from reportlab.pdfgen.canvas import Canvas

photo = Image.frombytes("RGB", (2400, 400), random.Random(1).randbytes(2400 * 400 * 3))
upright = Image.Exif()
upright[0x0112] = 6
photo.save("photo.jpg", quality=95, exif=upright)

report = Canvas("report.pdf")
for text in ("Revenue rose in São Paulo", "", "The end"):
    report.drawString(100, 700, text)
    report.showPage()
report.save()

workbook = openpyxl.Workbook()
workbook.active.title = "销售"
for row in (
    ["day", "region", "revenue"],
    [datetime.date(2025, 3, 4), "华东\n北", 12.5],
    [None, None, "=SUM(C2:C2)"],
):
    workbook.active.append(row)
workbook.create_sheet("Notes")["B3"] = "fine"
workbook.save("sales.xlsx")
# XlsxWriter stores 0 as the result of every formula.
with zipfile.ZipFile("sales.xlsx") as source, zipfile.ZipFile("zeros.xlsx", "w") as zeros:
    for member in source.namelist():
        zeros.writestr(member, re.sub(rb"</f><v ?/>|</f><v></v>", b"</f><v>0</v>", source.read(member)))
workbook.active["XFD1048576"] = "far away"
workbook.save("vast.xlsx")


def word(name, *pieces):
    with (
        zipfile.ZipFile(name, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as file,
        file.open("word/document.xml", "w", force_zip64=True) as xml,
    ):
        xml.write(
            b'<w:document xmlns:w="http://schemas.openxmlformats.org/wordprocessingml/2006/main"><w:body>'
        )
        for piece in pieces:
            xml.write(piece.encode())
        xml.write(b"</w:body></w:document>")


def paragraph(*runs, style=""):
    return f"<w:p><w:pPr>{style}</w:pPr>" + "".join(f"<w:r><w:t>{run}</w:t></w:r>" for run in runs) + "</w:p>"


row = "<w:tr>" + "".join(f"<w:tc>{paragraph(cell)}</w:tc>" for cell in ("North", "7")) + "</w:tr>"
title = paragraph("Plan", style='<w:pStyle w:val="Heading1"/>')
word("plan.docx", title, paragraph("R&amp;D gr", "ows"), f"<w:tbl>{row}</w:tbl>")
word("contract.docx", paragraph("Pay", style="<w:numPr><w:ilvl/></w:numPr>"))
with zipfile.ZipFile("contract.docx", "a") as contract:
    contract.writestr("word/footer1.xml", paragraph("Confidential"))
with zipfile.ZipFile("talk.pptx", "w") as talk:
    for number in (10, 2):
        talk.writestr(f"ppt/slides/slide{number}.xml", f"<a:p><a:r><a:t>Point {number}</a:t></a:r></a:p>")
word("bomb.docx", "<w:p><w:r><w:t>", *["x" * (1 << 20)] * 900)

with open("report.pdf", "rb") as whole, open("cut.pdf", "wb") as cut:
    cut.write(whole.read(300))
with open("export.xls", "w", encoding="gbk") as text:
    text.write("地区,销售额\n华东地区,12\n")
os.mkdir(".venv")
for name in (".venv/library.py", "main.py"):
    with open(name, "w") as text:
        text.write("华东地区")
