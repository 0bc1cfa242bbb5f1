"""Data, nets and scores, each as a `Job`."""
