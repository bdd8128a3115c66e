"""The HTTPS coordinator and the real client."""
