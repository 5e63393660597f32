"""The methods of ``Communicator`` by topic: their signatures and their documentation."""
