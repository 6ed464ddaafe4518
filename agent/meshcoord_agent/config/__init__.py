"""What `meshrun` was asked to do, by its flags and by the variables of a scheduler."""
