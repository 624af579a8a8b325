"""Remarks as text, JSON and a page."""
