from benchmarks.race.runner import main

main()
