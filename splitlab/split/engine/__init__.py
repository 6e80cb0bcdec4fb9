"""What Split, Relay and place share: stages here or on a worker, and the training state spread over them."""
