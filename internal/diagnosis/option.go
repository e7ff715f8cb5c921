package diagnosis

import (
	"slices"
	"strings"
)

// Option is one way to fix a finding. It takes all its changes; of those that name a library, only the client's own.
type Option struct {
	Changes []Change `json:"changes"`
	// Note is a sentence on what the option costs, or what it needs.
	Note string `json:"note,omitempty"`
}

// Change is one step of an Option.
type Change struct {
	// Where is "client", "application", "topic", "broker" or "batchfit".
	Where string `json:"where"`
	// Library is set if the client's is not known, and the change is for one that is likely.
	Library string `json:"library,omitempty"`
	// Setting and Value are absent if the step is not a setting.
	Setting string `json:"setting,omitempty"`
	Value   string `json:"value,omitempty"`
	// Text is the whole step as a clause, such as "set the producer's batch.size to 900000".
	Text string `json:"text"`
}

// The values of Where.
const (
	inClient, inApplication, inTopic, inBroker, inProxy = "client", "application", "topic", "broker", "batchfit"
)

// step returns an option with one change that is not a setting.
func step(where, text string) Option { return Option{Changes: []Change{{Where: where, Text: text}}} }

func (o Option) with(more Option) Option {
	return Option{Changes: slices.Concat(o.Changes, more.Changes), Note: sentences(o.Note, more.Note)}
}

func (o Option) noting(note string) Option { return o.with(Option{Note: note}) }

// offered leaves out the options that have no change.
func offered(options ...Option) []Option {
	return slices.DeleteFunc(options, func(o Option) bool { return len(o.Changes) == 0 })
}

// setting returns an option with one change. Owner is whose setting it is, such as "the topic's ".
func setting(where, owner, name, value string) Option {
	return Option{Changes: []Change{{Where: where, Setting: name, Value: value, Text: "set " + owner + name + " to " + value}}}
}

func topicConfig(name, value string) Option { return setting(inTopic, "the topic's ", name, value) }
func producerSetting(name, value string) Option {
	return setting(inClient, "the producer's ", name, value)
}

// inEachLibrary joins the options for the libraries that a client is likely to use.
func (who identity) inEachLibrary(option func(identity) Option) (all Option) {
	var rejecting []string
	for _, library := range who.likely() {
		o := option(library)
		for i := 0; who.software == unknown && i < len(o.Changes); i++ {
			o.Changes[i].Library, o.Changes[i].Text = library.name, strings.Replace(o.Changes[i].Text, "the producer's ", "", 1)
		}
		if o.Note == library.name+rejectsLargerRecords {
			rejecting, o.Note = append(rejecting, library.name), ""
		} else if strings.Contains(all.Note, o.Note) {
			o.Note = ""
		}
		all = all.with(o)
	}
	if len(rejecting) > 0 {
		all = all.noting(enumerated(rejecting) + rejectsLargerRecords)
	}
	return all
}

// String gives the option in a sentence or two.
func (o Option) String() string {
	var text strings.Builder
	for i, c := range o.Changes {
		sameLibrary := i > 0 && c.Library == o.Changes[i-1].Library
		switch {
		case sameLibrary:
			text.WriteString(", and ")
		case i > 0 && c.Library != "" && o.Changes[i-1].Library != "":
			text.WriteString("; ")
		case i > 0:
			text.WriteString("; and ")
		}
		if c.Library != "" && !sameLibrary {
			text.WriteString("in " + c.Library + ", ")
		}
		text.WriteString(c.Text)
	}
	return strings.TrimSpace(capitalized(text.String()) + ". " + o.Note)
}

func capitalized(text string) string {
	if text == "" {
		return ""
	}
	return strings.ToUpper(text[:1]) + text[1:]
}

func inWords(options []Option) string {
	sentences := make([]string, len(options))
	for i, o := range options {
		sentences[i] = o.String()
	}
	return strings.Join(sentences, " Or: ")
}
