"""`ablate`: what a phrase's words owe to its object, and the object to the phrase."""
