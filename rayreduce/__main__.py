from rayreduce.cli import main

main(prog_name="rayreduce")
