"""Reads PDFs with PDFium, in a process of its own, since a small file can take any memory."""
