"""Drawings and pages. They are SVG and HTML that need no network and no plotting library."""
