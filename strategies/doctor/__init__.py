"""`instep doctor`: can this machine run a distributed job? It needs no root and changes nothing."""
