"""One model on several MPI ranks. Each runs all but the routed experts and the head, which they share."""
