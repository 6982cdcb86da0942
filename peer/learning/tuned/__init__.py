"""`localized-sam-tuned`. docs/method.md explains its parts."""
