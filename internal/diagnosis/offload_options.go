package diagnosis

import (
	"fmt"
	"regexp"
	"slices"
	"strings"

	"github.com/batchfit/batchfit/config"
	"github.com/batchfit/batchfit/internal/limits"
	"github.com/batchfit/batchfit/internal/observe"
	"github.com/batchfit/batchfit/internal/stub"
)

const (
	suggestedStore = "kafka://batchfit-offload"
	// stubOverhead is more than a stub adds to a record's key and headers, apart from the store's URI and the topic's name.
	stubOverhead = 700
	// usualResponseLimit is the size of a response above which librdkafka and kafka-python stall by default.
	usualResponseLimit = 100_000_000
	firstProduceOfV2   = 3

	throughProxy = "Consumers must read the topic through batchfit: any other gets a stub in place of such a record."
	needsRestart = "That needs a restart of batchfit."
	needsMemory  = "That needs a restart of batchfit, and raises its memory bound."
)

func (s *situation) hasStore() bool { return s.engine.settings != nil && s.engine.settings.Offloads() }

// offloads reports whether the settings in force offload the flow's records.
func (s *situation) offloads() bool { return s.splits() && s.hasStore() && !s.ruleStopsOffload() }

func (s *situation) ruleStopsOffload() bool {
	if s.rule == 0 {
		return false
	}
	offload := s.engine.settings.Rules[s.rule-1].Offload
	return offload != nil && !*offload
}

func (s *situation) offloadMax() int {
	if s.engine.settings == nil {
		return config.DefaultOffloadMax
	}
	return s.engine.settings.LargestOffloaded()
}

// allowsStubs reports whether the records of a trouble are known to have stubs that the topic takes.
func (s *situation) allowsStubs(t *trouble) bool {
	limit, _ := s.safeLimit(t)
	_, source := s.limit(t)
	stubBytes := t.largestKeyAndHeaders + stubOverhead + 2*len(s.name)
	if s.hasStore() {
		stubBytes += len(s.engine.settings.Offload)
	}
	switch configs := s.topic.configs; {
	case t.largestValue == 0: // its batch could not be opened
		return false
	case t.obstacle == observe.LargeKeyOrHeader, t.obstacle == observe.NoHeaders, configs != nil && configs.OldFormat:
		return false
	case s.engine.broker.NewestProduce < firstProduceOfV2 && s.client.magics&(1<<2) == 0:
		return false
	case source == limits.SourceOperator && t.alone.Counted <= s.topic.own: // in split mode it goes to the broker whole
		return false
	}
	return stubBytes <= safeCap(min(limit, stub.MaxBytes))
}

// offloading returns all that it takes to have the records of a trouble offloaded. It has no changes if that is nothing, or
// if they cannot be.
func (s *situation) offloading(t *trouble) (o Option) {
	if t.kind != offloaded && (!s.allowsStubs(t) || t.largestValue > config.HighestOffloadMax) {
		return o
	}
	if !s.splits() {
		o = s.splitting()
	}
	if !s.hasStore() {
		o = o.with(s.proxySetting("offload", suggestedStore, false)).noting("The store can also be s3://BUCKET/PREFIX or a folder.")
		if settings := s.engine.settings; t.user != "" || settings != nil && settings.SASLMechanism != "" {
			o = o.noting("For a topic, batchfit needs an account of its own: see --service-sasl-mechanism.")
		}
	}
	if s.ruleStopsOffload() {
		o = o.with(s.proxySetting("offload", "true", true))
	}
	if t.largestValue > s.offloadMax() {
		o = o.with(higherOffloadMax(t.largestValue))
	}
	if s.engine.settings != nil && slices.ContainsFunc(o.Changes, func(c Change) bool { return c.Setting == "--offload" || c.Setting == "--offload-max" }) {
		o = o.noting(needsMemory)
	}
	return o.noting(throughProxy)
}

// plainFolder matches a folder that can be pasted into a shell.
var plainFolder = regexp.MustCompile(`^/[a-zA-Z0-9._=/-]*$`)

// useStore returns the option of changing --offload to the store that a stub names, which is "" if that is not known.
func useStore(uri string) Option {
	const caution = "Do so only if that store is yours, as any producer can write a stub. Stubs that name the present store are then not resolved. "
	value, isFolder := strings.CutPrefix(strings.TrimSuffix(uri, "/"), "file://")
	if uri == "" || isFolder && !plainFolder.MatchString(value) {
		return step(inProxy, "give this batchfit the --offload of the one that wrote the stub").noting("The stub's value names that store. " + needsRestart)
	}
	return setting(inProxy, "batchfit's ", "--offload", value).noting(caution + needsRestart)
}

func higherOffloadMax(valueBytes int) Option {
	o := setting(inProxy, "batchfit's ", "--offload-max", mebibytes(min(withHeadroom(valueBytes), config.HighestOffloadMax)))
	if valueBytes > config.DefaultOffloadMax {
		o.Note = fmt.Sprintf("Most consumers need a higher limit for a response over %s, such as librdkafka's receive.message.max.bytes.", size(usualResponseLimit))
	}
	return o
}

// isOffloadedNow reports whether records that failed for their size no longer do: a reload has turned offload on for them, or
// a record has been offloaded since.
func (s *situation) isOffloadedNow(record *trouble) bool {
	if later := s.find(offloaded); later != nil && later.lastAt.After(record.lastAt) {
		return later.saved && s.wouldOffload(record)
	}
	return s.engine.settingsAt.After(record.lastAt) && s.wouldOffload(record)
}

// hasOffloadedSince reports whether the latest batch with a record to offload came after those of a trouble, and is stored.
func (s *situation) hasOffloadedSince(t *trouble) bool {
	later := s.find(offloaded)
	return later != nil && later.saved && later.lastAt.After(t.lastAt)
}

// wouldOffload reports whether the settings in force offload the records of a trouble, if nothing else is wrong with them.
func (s *situation) wouldOffload(record *trouble) bool {
	return s.offloads() && record.obstacle == "" && s.allowsStubs(record) && record.largestValue <= s.offloadMax()
}

// whyNotOffloaded says why a proxy that has a store does not offload the records of a trouble.
func (s *situation) whyNotOffloaded(t *trouble) string {
	switch {
	case !s.hasStore():
		return ""
	case t.obstacle != "":
		return fmt.Sprintf("It was not offloaded, as %s.", t.obstacle)
	case !s.splits():
		return fmt.Sprintf("batchfit offloads only in split mode, and the mode is %s.", s.policy.Mode)
	case s.ruleStopsOffload():
		return fmt.Sprintf("Such records are not offloaded, as rule %d has offload: false.", s.rule)
	}
	return ""
}
