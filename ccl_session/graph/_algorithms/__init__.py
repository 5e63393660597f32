"""Each module holds one algorithm: the public function, then the job that the ranks run."""
