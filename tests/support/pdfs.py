"""PDFs from a writer that is not the reader's."""

import io

import PIL.Image
import PIL.ImageDraw
from reportlab.lib.utils import ImageReader
from reportlab.pdfgen.canvas import Canvas


def pdf(*pages, password=None):
    """Each page is its text, or a function that draws it."""
    canvas = Canvas(file := io.BytesIO(), encrypt=password)
    for page in pages:
        if callable(page):
            page(canvas)
        else:
            text = canvas.beginText(60, 780)
            text.textLines(page)
            canvas.drawText(text)
        canvas.showPage()
    canvas.save()
    return file.getvalue()


def scan(words, stamp=""):
    """A page that is a picture of `words`, with `stamp` as its only text."""
    picture = PIL.Image.new("RGB", (800, 1100), "white")
    PIL.ImageDraw.Draw(picture).text((80, 450), words, "black", font_size=160)

    def draw(canvas):
        canvas.drawImage(ImageReader(picture), 0, 0, 595, 842)
        canvas.drawString(20, 20, stamp)

    return draw


def endless_pdf():
    """Of 4 KB, whose forms each draw the next ten times."""

    def draw(canvas):
        for depth in range(12):
            canvas.beginForm(str(depth))
            canvas.drawString(10, 10, "a")
            for _ in range(10 * bool(depth)):
                canvas.doForm(str(depth - 1))
            canvas.endForm()
        canvas.doForm("11")

    return pdf(draw)
