"""A one-page PDF with text that a reader sees and text that only an extractor does."""

import textwrap

_INVISIBLE = 3
"""The text rendering mode that neither fills nor strokes."""


def _text(text: str, top: int, mode: int) -> bytes:
    lines = [line.encode("cp1252", "replace") for line in textwrap.wrap(text, 90, break_long_words=False)]
    escaped = [line.replace(b"\\", b"\\\\").replace(b"(", b"\\(").replace(b")", b"\\)") for line in lines]
    shown = b"".join(b"(%b ) Tj T*\n" % line for line in escaped)
    return b"BT /F1 11 Tf 14 TL %d Tr 56 %d Td\n%bET\n" % (mode, top, shown)


def pdf_with_hidden_text(visible: str, hidden: str) -> bytes:
    """Characters outside Windows-1252 become question marks."""
    content = _text(visible, 780, 0) + _text(hidden, 400, _INVISIBLE)
    objects = [
        b"<< /Type /Catalog /Pages 2 0 R >>",
        b"<< /Type /Pages /Kids [3 0 R] /Count 1 >>",
        b"<< /Type /Page /Parent 2 0 R /MediaBox [0 0 595 842] /Contents 4 0 R"
        b" /Resources << /Font << /F1 5 0 R >> >> >>",
        b"<< /Length %d >>\nstream\n%b\nendstream" % (len(content), content),
        b"<< /Type /Font /Subtype /Type1 /BaseFont /Helvetica /Encoding /WinAnsiEncoding >>",
    ]
    file, index = b"%PDF-1.4\n", b"0000000000 65535 f \n"
    for number, body in enumerate(objects, 1):
        index += b"%010d 00000 n \n" % len(file)
        file += b"%d 0 obj\n%b\nendobj\n" % (number, body)
    size = len(objects) + 1
    trailer = b"trailer\n<< /Size %d /Root 1 0 R >>\nstartxref\n%d\n%%%%EOF\n" % (size, len(file))
    return file + b"xref\n0 %d\n" % size + index + trailer
