package config

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"

	"github.com/alecthomas/kong"
	"go.yaml.in/yaml/v3"
)

// File is a settings file: YAML whose keys are the flags' names, and "rules". It is a kong.Resolver that gives
// way to the command line and to the environment.
type File struct {
	path     string
	problems []error
	// keys are those of the top level. Typed has their values as they stand in the file, and values as the flags get them.
	keys          []string
	typed, values map[string]string
	// lines holds the line of each setting, named as in a problem. Used is true of those that nothing overrides.
	lines map[problem]int
	used  map[string]bool
	rules []Rule
}

// ReadFile reads a settings file for the given flags. Its error names every key and value that is wrong.
func ReadFile(path string, flags []*kong.Flag) (*File, error) {
	text, err := os.ReadFile(path)
	if err != nil {
		return nil, fmt.Errorf("--config: %w", err)
	}
	f := &File{path: path, typed: map[string]string{}, values: map[string]string{}, lines: map[problem]int{}, used: map[string]bool{}}
	keys := []string{"rules"}
	for _, flag := range flags {
		keys = append(keys, flag.Name)
	}
	f.keys = keys
	seen := false
	for documents := yaml.NewDecoder(bytes.NewReader(text)); ; {
		var document yaml.Node
		if err := documents.Decode(&document); errors.Is(err, io.EOF) {
			return f, errors.Join(f.problems...)
		} else if err != nil {
			return nil, fmt.Errorf("%s: %s", path, explainYAML(err, text))
		}
		if root := document.Content[0]; root.Tag == "!!null" {
			continue
		} else if seen {
			f.wrong(root, "a second document starts here; the file must hold one")
		}
		seen = true
		f.eachKey(document.Content[0], keys, func(key, value *yaml.Node) {
			if i := slices.Index(keys, key.Value); i > 0 {
				f.readSetting(flags[i-1], key, value)
			} else {
				f.readRules(value)
			}
		})
	}
}

func explainYAML(err error, text []byte) string {
	message := strings.TrimPrefix(err.Error(), "yaml: ")
	switch {
	case bytes.Contains(text, []byte("\n\t")):
		return message + "; indent with spaces, not tabs"
	case bytes.Contains(text, []byte("```")):
		return message + "; remove the ``` lines, which belong to Markdown"
	case bytes.Contains(text, []byte("\u00a0")):
		return message + "; the file has a no-break space, as text copied from a page does"
	case bytes.Contains(text, []byte(": "+NodeIDPlaceholder)):
		return message + "; put a name that starts with {id} in quotes"
	case bytes.Contains(text, []byte(": *")):
		return message + "; put a pattern that starts with * in quotes"
	}
	return message
}

func (f *File) wrong(at *yaml.Node, text string) {
	f.problems = append(f.problems, fmt.Errorf("%s:%d: %s", f.path, at.Line, text))
}

func followAlias(node *yaml.Node) *yaml.Node {
	if node.Kind == yaml.AliasNode {
		return node.Alias
	}
	return node
}

// eachKey visits the keys of a mapping that are valid and have a value.
func (f *File) eachKey(mapping *yaml.Node, valid []string, visit func(key, value *yaml.Node)) {
	if mapping = followAlias(mapping); mapping.Kind != yaml.MappingNode {
		f.wrong(mapping, `expected lines of "key: value" here, with a space after the colon`)
		return
	}
	first := map[string]int{}
	for pair := range slices.Chunk(mapping.Content, 2) {
		switch key, value := pair[0], followAlias(pair[1]); {
		case !slices.Contains(valid, key.Value) && slices.Contains(f.keys, key.Value):
			f.wrong(key, key.Value+" is a general setting, which a rule cannot have; move it to the top level")
		case !slices.Contains(valid, key.Value):
			f.wrong(key, fmt.Sprintf("unknown key %q; the nearest is %s", key.Value, nearest(key.Value, valid)))
		case first[key.Value] > 0:
			f.wrong(key, fmt.Sprintf("%s is set on line %d already", key.Value, first[key.Value]))
		default:
			if first[key.Value] = key.Line; value.Tag != "!!null" {
				visit(key, value)
			}
		}
	}
}

// scalar returns a value as it was typed, so that YAML's guesses at its type change nothing.
func (f *File) scalar(key, value *yaml.Node) string {
	switch text := strings.TrimSpace(value.Value); {
	case value.Kind == yaml.MappingNode && key.Value == "broker-map":
		f.wrong(key, "broker-map: expected a list of ADVERTISED=DIALLED, with = between the two")
	case value.Kind != yaml.ScalarNode:
		f.wrong(key, key.Value+": expected a single value")
	case strings.ContainsAny(text, "“”‘’\u00a0"):
		f.wrong(key, key.Value+": has typographic quotes or spaces; retype them")
	default:
		return text
	}
	return ""
}

func (f *File) readSetting(flag *kong.Flag, key, value *yaml.Node) {
	items := []*yaml.Node{value}
	if (flag.IsSlice() || strings.HasSuffix(flag.PlaceHolder, ",...")) && value.Kind == yaml.SequenceNode {
		items = value.Content
	}
	var texts []string
	for _, item := range items {
		text := f.scalar(key, followAlias(item))
		texts = append(texts, text)
	}
	text := strings.Join(texts, ",")
	if text == "" && flag.Name == "allow-from" {
		f.wrong(key, "allow-from: "+noClients)
	}
	if text == "" {
		return
	}
	f.typed[key.Value] = text
	var truth bool
	switch {
	case flag.IsBool() && isBool(text, &truth):
		text = fmt.Sprint(truth)
	case (flag.PlaceHolder == "FILE" || flag.Name == "state" && isFolder(text) || flag.Name == "offload" && (&Offloading{Offload: text}).isPath()) && !filepath.IsAbs(text):
		text = filepath.Join(filepath.Dir(f.path), text)
	case flag.Enum != "" && !flag.EnumMap()[named(text)]:
		f.wrong(key, key.Value+": "+notOneOf(text, flag.EnumSlice()...))
	}
	token := kong.ScanFromTokens(kong.Token{Type: kong.FlagValueToken, Value: text})
	if err := flag.Parse(token, reflect.New(flag.Target.Type()).Elem()); err != nil {
		f.wrong(key, strings.TrimPrefix(err.Error(), "--"))
	}
	f.values[key.Value], f.lines[problem{Flag: key.Value}] = text, key.Line
}

// isBool reads any of YAML's words for true and false, in any letter case.
func isBool(text string, truth *bool) bool {
	return (&yaml.Node{Kind: yaml.ScalarNode, Value: named(text)}).Decode(truth) == nil
}

func (f *File) readRules(list *yaml.Node) {
	if list.Kind != yaml.SequenceNode {
		f.wrong(list, `rules: expected a list, with "- " in front of each rule`)
		return
	}
	for i, item := range list.Content {
		var rule Rule
		f.eachKey(item, []string{"topic", "client-id", "mode", "limit", "compress", "offload"}, func(key, value *yaml.Node) {
			text := f.scalar(key, value)
			f.lines[problem{Rule: i + 1, Flag: key.Value}] = key.Line
			switch key.Value {
			case "topic":
				rule.Topic = text
			case "client-id":
				rule.ClientID = text
			case "mode":
				rule.Mode = Mode(named(text))
			case "compress":
				rule.Compress = Compression(named(text))
			case "offload":
				if rule.Offload = new(bool); !isBool(text, rule.Offload) {
					f.wrong(key, fmt.Sprintf("offload: %q is not true or false; the store is a general setting", text))
				}
			default:
				rule.Limit = new(Size)
				if err := rule.Limit.UnmarshalText([]byte(text)); err != nil {
					f.wrong(key, "limit: "+err.Error())
				}
			}
		})
		if rule.Topic == "" && rule.ClientID == "" && len(f.problems) == 0 {
			f.wrong(item, `this rule has neither topic nor client-id; write topic: "*" to match everything`)
		}
		f.rules = append(f.rules, rule)
	}
}

// Validate is part of kong.Resolver. ReadFile has done the work.
func (*File) Validate(*kong.Application) error { return nil }

// Resolve is part of kong.Resolver.
func (f *File) Resolve(_ *kong.Context, _ *kong.Path, flag *kong.Flag) (any, error) { //nolint:forbidigo // kong's signature
	text, ok := f.values[flag.Name]
	if !ok || slices.ContainsFunc(flag.Envs, func(name string) bool { return os.Getenv(name) != "" }) {
		return nil, nil
	}
	f.used[flag.Name] = true
	return text, nil
}

// Typed returns a flag's value as it stands in the file, where a relative path is still so. It is "" unless that value is in force.
func (f *File) Typed(flag string) string {
	if !f.used[flag] {
		return ""
	}
	return f.typed[flag]
}

// Complete gives settings that were resolved through the file its rules, and checks them. A problem with a value
// from the file names its line.
func (f *File) Complete(c *Config) error {
	c.Rules = f.rules
	var problems []error
	for _, p := range c.problems() {
		if line := f.lines[problem{Rule: p.Rule, Flag: p.Flag}]; line > 0 && (p.Rule > 0 || f.used[p.Flag]) {
			problems = append(problems, fmt.Errorf("%s:%d: %s: %s", f.path, line, p.Flag, p.Text))
		} else {
			problems = append(problems, p)
		}
	}
	return errors.Join(problems...)
}
