"""The HTTPS coordinator and its enrolment. It never imports the client."""
