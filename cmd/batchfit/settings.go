package main

import (
	"errors"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/alecthomas/kong"
	"github.com/mattn/go-isatty"
	"github.com/rs/zerolog"

	"github.com/batchfit/batchfit/config"
)

// commandGroup is the group of the flags that are not settings, and so no keys of the settings file.
const commandGroup = "This command:"

// settings are the flags that serve, check and offload share.
type settings struct {
	File string `name:"config" placeholder:"FILE" help:"Settings file in YAML. Its keys are these flags' names, and rules. Flags win over variables, and those over the file."`
	config.Config
	Grace           time.Duration `group:"Monitoring and stopping:" placeholder:"DURATION" default:"20s" help:"How long to serve on after SIGTERM while clients are connected (default ${default})."`
	ContainerMemory config.Size   `group:"Guards:" placeholder:"SIZE" help:"Most memory that the process may have; by default, its cgroup's limit. Guards that are not set are lowered to fit."`
	logFlags

	// set holds the flags that the command line, a variable or the file gives.
	set map[string]bool
	// typedOffload is Offload as the settings file has it, if it comes from there.
	typedOffload string
}

// load returns the settings of a command line, with those of its settings file, and checks them. Kong has to parse
// twice, as only the first time tells which file to read.
func load(args []string) (*settings, error) { return loadBeside(nil, args) }

// loadBeside is load for a command with arguments of its own, and flags in commandGroup.
func loadBeside(own kong.Plugins, args []string) (*settings, error) {
	parse := func(options ...kong.Option) (*settings, []*kong.Flag, error) {
		var s settings
		parser := kong.Must(&struct{ kong.Plugins }{append(kong.Plugins{&s}, own...)}, append(options, kong.DefaultEnvars("BATCHFIT"), kong.NoDefaultHelp())...)
		parsed, err := parser.Parse(args)
		if err == nil {
			if s.set = flagsSet(parsed); s.set["allow-from"] && len(s.AllowFrom) == 0 {
				s.AllowFrom = []string{""} // for Check to reject
			}
		}
		return &s, slices.DeleteFunc(parser.Model.Flags, func(f *kong.Flag) bool { return f.Name == "config" || f.Tag.Group == commandGroup }), err
	}
	s, flags, err := parse()
	if err != nil {
		return nil, err
	}
	if s.File == "" {
		return s, errors.Join(s.Check(), s.checkContainerMemory(), s.checkOffloadMax())
	}
	file, err := config.ReadFile(s.File, flags)
	if err != nil {
		return nil, err
	}
	if s, _, err = parse(kong.Resolvers(file)); err != nil {
		return nil, err
	}
	s.typedOffload = file.Typed("offload")
	return s, errors.Join(file.Complete(&s.Config), s.checkContainerMemory(), s.checkOffloadMax())
}

func flagsSet(parsed *kong.Context) map[string]bool {
	set := map[string]bool{}
	for _, step := range parsed.Path { // the file's values are among these
		if step.Flag != nil {
			set[step.Flag.Name] = true
		}
	}
	for _, flag := range parsed.Flags() {
		if slices.ContainsFunc(flag.Envs, func(name string) bool { return os.Getenv(name) != "" }) {
			set[flag.Name] = true
		}
	}
	return set
}

// choice is one of a flag's named values, typed in any letter case.
type choice string

func (c *choice) UnmarshalText(text []byte) error { //nolint:unparam // encoding.TextUnmarshaler's signature
	*c = choice(strings.ToLower(strings.TrimSpace(string(text))))
	return nil
}

type logFlags struct {
	LogLevel  choice `group:"Monitoring and stopping:" enum:"debug,info,warn,error" default:"info" placeholder:"LEVEL" help:"debug, info, warn or error (default ${default})."`
	LogFormat choice `group:"Monitoring and stopping:" enum:"auto,text,json" default:"auto" placeholder:"FORMAT" help:"text, json, or auto: text on a terminal and JSON elsewhere (default ${default})."`
}

func (f logFlags) logger() zerolog.Logger {
	log := zerolog.New(os.Stderr)
	terminal := isatty.IsTerminal(os.Stderr.Fd())
	if f.LogFormat == "text" || f.LogFormat == "auto" && terminal {
		log = zerolog.New(zerolog.ConsoleWriter{Out: os.Stderr, TimeFormat: time.TimeOnly, NoColor: !terminal || os.Getenv("NO_COLOR") != ""})
	}
	level, _ := zerolog.ParseLevel(string(f.LogLevel)) // one of the flag's values
	return log.Level(level).With().Timestamp().Logger()
}
