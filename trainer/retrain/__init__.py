"""Fine-tuning the live model on a site's labels, with promotion and rollback."""
