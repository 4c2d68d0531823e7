"""What the picker says about itself: metric instruments, health checks and logs."""
