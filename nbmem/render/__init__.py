"""Reports as text, HTML, charts and widgets."""
