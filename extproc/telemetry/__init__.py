"""What the picker says about itself: metric instruments, health checks, logs and traces."""
