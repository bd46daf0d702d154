"""From collectors to evidence to a report, for any front."""
