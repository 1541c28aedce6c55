from benchmarks.changing.comparing import main

main()
