"""Running a program one step at a time, on real threads and in virtual time."""
