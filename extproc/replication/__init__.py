"""What replicas share through Redis: snapshots of each endpoint's blocks and history, and their bookings."""
