from hydit.cli import run_program

run_program()
