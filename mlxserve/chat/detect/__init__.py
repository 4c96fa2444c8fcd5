"""Finds out how a chat template marks up replies, by rendering probe conversations."""
