"""`compare`, and the page that it writes."""
