from condgen.cli import main

raise SystemExit(main())
