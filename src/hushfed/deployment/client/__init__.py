"""The real client. It never imports the coordinator."""
